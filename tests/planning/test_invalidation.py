"""Each setting invalidates what its field says, and nothing else."""

import json
import shutil
from dataclasses import fields, make_dataclass, replace

import pytest

from pipeline.config.fields import setting
from pipeline.config.jobfile import load_job
from pipeline.errors import ConfigError
from pipeline.planning.changes import refuse_changes, stored_settings, stored_source
from pipeline.planning.resolved import ResolvedJob
from pipeline.records import Shard
from pipeline.state.manifest import Manifest

SHARD = Shard(name="a.parquet", uri="in/a.parquet", format="parquet", size=1, version="1")
JOB = {
    "input": {"uri": "in"},
    "output": {"uri": "out"},
    "model": {"name": "replaced"},
    "dedupe": {"near": "mark"},
    "tasks": {"a": {"prompt": "What?", "temperature": 1}},
}
# Another value for each setting that is not tried with true or false, or with the first of 3 and 0.25 that it takes.
OTHER = {
    "input": {
        "uri": "elsewhere",
        "format": "csv",
        "media": "photo",
        "id": "name",
        "filter": "a > 1",
        "exclude": "*.tmp",
        "encoding": "cp1252",
        "base": "photos",
        "allow_paths": "photos",
        "allow_hosts": "127.0.0.1",
        "rows": "data",
        "pages": "each",
    },
    "output": {"uri": "elsewhere", "state": "shared"},
    "model": {"dtype": "float16"},
    "media": {"background": "black", "video": {"frames": 2}},
    "dedupe": {"by": "bytes", "near": None},
    "encoder": {"mode": "pool"},
    "engine": {"backend": "transformers", "args": {"kv_cache_dtype": "fp8"}},
    "tasks.a": {
        "prompt": "Why?",
        "system": "Be brief.",
        "examples": {"prompt": "Who?", "answer": "Me"},
        "stop": ".",
        "choices": ["a", "b"],
        "schema": {"type": "boolean"},
        "hidden_states": {},
        "when": "a > 1",
        "retry": [{"max_tokens": 9}],
    },
}
# These need another model, an adapter or another task.
UNTRIED = {f"model.{name}" for name in ("name", "revision", "lora", "min_pixels", "max_pixels", "chat_template_kwargs")}
UNTRIED |= {f"tasks.a.{name}" for name in ("thinking", "embedding", "lora", "model", "max_pixels", "cascade")}
UNTRIED |= {"tasks.a.coordinates"}  # and this a schema


def sections(job):
    return {name: section for name, section in vars(job).items() if name != "tasks"} | {"tasks.a": job.tasks["a"]}


FIELDS = {f"{name}.{own.name}": own for name, section in sections(load_job(JOB)).items() for own in fields(section)}


@pytest.fixture
def job(cheap_model):
    return load_job(JOB, {"model.name": cheap_model})


def stored(job):
    resolved = ResolvedJob.resolve(job)
    scan_id = resolved.scan_id(SHARD)
    return scan_id, resolved.requests_id(scan_id), Manifest(stored_settings(resolved), None, stored_source(job))


def with_another_value(job, key):
    section, _, name = key.rpartition(".")
    if name in OTHER.get(section, ()):
        return load_job(vars(job), {key: OTHER[section][name]})
    if FIELDS[key].type is bool:
        return load_job(vars(job), {key: not FIELDS[key].default})
    try:
        return load_job(vars(job), {key: 3})
    except ConfigError:
        return load_job(vars(job), {key: 0.25})


@pytest.mark.parametrize("key", sorted(FIELDS.keys() - UNTRIED))
@pytest.mark.slow
def test_a_change_invalidates_what_the_field_declares(job, key):
    declared = set(FIELDS[key].metadata["json_schema_extra"]["invalidates"])
    scan, requests, manifest = stored(job)
    new_scan, new_requests, new_manifest = stored(with_another_value(job, key))
    try:
        refuse_changes(manifest, new_manifest)
        needs_update = False
    except ConfigError:
        needs_update = True
    assert needs_update == bool(declared & {"answers", "output"})
    if key != "engine.context_length":  # it renames only the index's table of requests
        assert (new_scan != scan) == ("index" in declared)
    assert ((new_requests, needs_update) == (requests, False)) == (declared == {"nothing"})


@pytest.mark.parametrize("name", ["input", "output", "model", "media", "dedupe", "encoder", "engine", "run"])
def test_a_later_setting_at_its_default_changes_nothing_stored(job, name):
    section = getattr(job, name)
    added = ("added", int, setting(7, "index", "answers", "output"))
    later = make_dataclass("Later", [added], bases=(type(section),), frozen=True)
    before, after = stored(job), stored(replace(job, **{name: later(**vars(section))}))
    assert after[:2] == before[:2]
    refuse_changes(before[2], after[2])


@pytest.mark.parametrize("key", ["engine.context_length", "engine.args.max_model_len"])
def test_a_context_longer_than_the_models_is_refused_unless_it_is_stretched(job, key, tmp_path, monkeypatch):
    most = ResolvedJob.resolve(job).context_length
    assert ResolvedJob.resolve(load_job(vars(job), {key: most})).context_length == most
    longer = load_job(vars(job), {key: most + 1})
    with pytest.raises(ConfigError, match=f"{key} is {most + 1:,}, but .* takes at most {most:,} tokens"):
        ResolvedJob.resolve(longer)

    folder = shutil.copytree(job.model.name, tmp_path / "yarn")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["rope_scaling"] = {"rope_type": "yarn", "factor": 2.0}
    (folder / "config.json").write_text(json.dumps(config))
    for stretch in ({"model.name": folder}, {"engine.args.hf_overrides": {"max_position_embeddings": 2 * most}}):
        assert ResolvedJob.resolve(load_job(vars(longer), stretch)).context_length == most + 1
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert ResolvedJob.resolve(longer).context_length == most + 1
