"""What users can rely on, as one line for each fact. An addition adds lines, and any other change takes one away.

To record a release, run `python -m tests.released.surface > tests/released/VERSION.txt` in a checkout of it.
"""

import argparse
import contextlib
import importlib.util
import inspect
import json
import os
import pkgutil
import shutil
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import pipeline
from pipeline.cli import _parser
from pipeline.config.jobschema import job_schema
from tests.support.local import run_locally

STORED = Path(__file__).parents[1] / "stored" / "v1"
WRITTEN = 1_700_000_000  # the stored inputs' time, which git does not keep

# Beside the package's own exports, the manual and jobs/run.py name these.
NAMED = ("pipeline.engines:Engine", "pipeline.models.base:Family", "pipeline.cli:main")
# The defaults of these keys change only a job's speed.
TUNING = ("cache_mib", "queue_mib", "partition_rows", "wave_shards", "replicas", "http_per_host")

EXAMPLE = {"prompt": "Indoors?", "answer": "No"}
TASKS = {
    "greedy": {"prompt": "Describe {{ title }}.", "system": "Be brief.", "max_tokens": 2, "stop": ["."]},
    "sampled": {"prompt": "Tell a story.", "temperature": 0.7, "top_p": 0.9, "top_k": 5, "n": 2, "max_tokens": 2},
    "taught": {"prompt": "Indoors?", "examples": [EXAMPLE], "max_tokens": 2},
    "choice": {"prompt": "Indoors?", "choices": ["Yes", "No"]},
    "typed": {"prompt": "What?", "schema": {"properties": {"lit": {"type": "boolean"}}, "required": ["lit"]}},
    "last": {"prompt": "What?", "hidden_states": {}},
    "every": {"prompt": "What?", "hidden_states": {"layers": [0, 1], "at": "all"}},
    "vector": {"embedding": True},
}


def copy_stored_job(folder):
    shutil.copytree(STORED, folder)
    for path in (folder / "in").iterdir():
        os.utime(path, (WRITTEN, WRITTEN))
    return folder


def names():
    for path in (*(f"pipeline:{name}" for name in pipeline.__all__), *NAMED):
        found = pkgutil.resolve_name(path)
        yield from _class(path, found) if inspect.isclass(found) else _function(path, found)
    if importlib.util.find_spec("pipeline.k8s.tick"):  # the CronJobs that users have applied run it
        yield "pipeline.k8s.tick is a module"


def _class(path, kind):
    yield from (f"{path} is a {base.__name__}" for base in kind.__mro__)
    if issubclass(kind, Exception):
        yield f"{path} exits with {kind.exit_status}"
        return
    yield f"{path} leaves {sorted(getattr(kind, '__abstractmethods__', ()))} to its subclasses"
    for name in dir(kind):
        if not name.startswith("_") or name in ("__enter__", "__exit__", "__len__", "_repr_html_"):
            yield f"{path} has {name}"
            if callable(member := getattr(kind, name)):
                yield from _function(f"{path}.{name}", member)
    if kind is not pipeline.Result:  # users are given one, and never make one
        yield from _function(path, kind)


def _function(path, function):
    parameters = inspect.signature(function).parameters.values()
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    yield f"{path} needs {[one.name for one in named if one.default is one.empty]}"
    for place, one in enumerate(named):
        yield f"{path} takes {one.name}" + ("" if one.default is one.empty else f"={one.default!r}")
        if one.kind is not one.KEYWORD_ONLY:
            yield f"{path} takes {one.name} in place {place}"


def flags(parser=None):
    parser = parser or _parser()
    command = parser.prog
    yield f"{command} needs {[action.dest for action in parser._actions if action.required]}"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                yield from flags(inner)
            continue
        values = {0: "no value", None: "a value", "?": "a value or none"}.get(action.nargs, action.nargs)
        for flag in action.option_strings or [action.dest.upper()]:
            yield f"{command} {flag} takes {values}, by default {action.default!r}"


def job_keys(schema=None, key="job"):
    schema = job_schema() if schema is None else schema
    kinds = schema.get("type", [])
    yield from (f"{key} may be {kind}" for kind in ([kinds] if isinstance(kinds, str) else kinds))
    yield from (f"{key} may be {value!r}" for value in schema.get("enum", ()))
    if "default" in schema and not key.endswith(TUNING):
        yield f"{key} is {schema['default']!r} by default"
    if "properties" in schema:
        yield f"{key} needs {schema.get('required', [])}"
    inner = [(option, key) for option in schema.get("anyOf", ())]
    inner += [(value, f"{key}.{name}") for name, value in schema.get("properties", {}).items()]
    inner += [(schema.get("items"), f"{key}[]"), (schema.get("additionalProperties"), f"{key}.NAME")]
    for value, name in inner:
        if isinstance(value, dict):
            yield from job_keys(value, name)


def results():
    """What a job with each kind of task gives and stores."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(copy_stored_job(Path(scratch, "job"))):
        job = {"input": {"uri": "in"}, "output": {"uri": "new"}, "model": {"name": "./model"}, "tasks": TASKS}
        job |= {"dedupe": {"near": "mark"}, "engine": {"backend": "transformers"}}
        summary, rows = run_locally(job)
        records = {
            "summary": summary.as_dict(),
            "_summary.json": json.loads(Path("new/_summary.json").read_text()),
            "plan": pipeline.plan(job).as_dict(),
            "peek": pipeline.peek(job)[0],
        }
        for name, record in records.items():
            yield from (f"{name} has {key}" for key in record)
        yield from (f"summary has seconds.{stage}" for stage in summary.seconds)
        for field in pq.read_table("new").schema:
            yield from _column(field.name, field.type)
        for row in rows:
            yield f"row {row['source_row']} of {row['source']} is {row['row_id']}, with media {row['media_keys']}"
        for path in Path("new/_state/index").iterdir():
            if "task" in (table := pq.read_table(path)).column_names:
                yield from (f"task {one['task']} asks for {one['key']}" for one in table.to_pylist() if one["key"])


def _column(name, kind):
    if pa.types.is_struct(kind):
        for field in kind:
            yield from _column(f"{name}.{field.name}", field.type)
    else:
        yield f"column {name} is {kind}"


PARTS = {"names": names, "flags": flags, "job": job_keys, "results": results}


def facts(part):
    return {f"{part}: {fact}" for fact in PARTS[part]()}


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        lines = sorted(fact for part in PARTS for fact in facts(part))
    print("\n".join(lines))
