"""Seeded histories of one job. Rows come, change and go from night to night, and the last night adds a task."""

import json
import random
import shutil
from dataclasses import replace

from tests.support.by_rule import ByRule
from tests.support.jobs import picture, write_shard

_TASKS = {
    "kind": {"prompt": "Kind? {{ hint }}", "choices": ["Receipt", "Letter"]},
    "total": {
        "prompt": "{{ order }} of {{ tasks.kind }}.",
        "when": "tasks.kind == 'Receipt'",
        "max_tokens": 8,
        "retry": [{"max_tokens": 32}],
    },
}
_LATER_TASK = {"prompt": "Say checked {{ tasks.total }}.", "temperature": 1}
_ORDERS = {0: "need 20", 2: "Say the sum", 4: "refuse", 6: "need 99"}  # the last is cut off on its retry too
_DAMAGED = 7


class Signing(ByRule):
    """Its answers say which picture and seed they are for."""

    async def generate(self, prompt, sampling):
        completion = await super().generate(prompt, sampling)
        return replace(completion, text=f"{completion.text} {prompt.media[0].key[:6]} {sampling.seed}")


def nights(seed, folder, model, log):
    """Lays out each night's input, and yields its job. The seed picks the input's form and the settings."""
    draw, write = random.Random(seed), (_tables, _links, _pictures)[seed % 3]
    tasks = _TASKS
    if seed % 5 == 4:
        small = {"name": str(model), "max_tiles": 1}
        cascade = {"model": small, "agreement": 0.5, "confidence": 0.5, "sample": 3}
        tasks = tasks | {"kind": tasks["kind"] | {"cascade": cascade}}
    job = {
        "input": {"uri": str(folder / "in" / ("*.jsonl" if write is _links else ""))},
        "output": {"uri": str(folder / "out"), "max_removed": 1, "state": str(folder / "shared") if seed % 2 else None},
        "model": {"name": str(model)},
        "encoder": {"mode": "engine"},  # a tower would take half of the time, and stores nothing
        "engine": {"backend": f"{__name__}:Signing", "args": {"log": str(log)}},
        "dedupe": ({}, {"by": "bytes"}, {}, {"near": "mark"})[seed % 4],
        "run": {"wave_shards": 1, "partition_rows": draw.choice([8, 1000])},
        "tasks": tasks,
    }

    def lay_out(**groups):
        for name, numbers in groups.items():
            write(folder, name, numbers)

    def drawn(count):
        return draw.choices(range(12), k=count)  # so few that some are copies

    lay_out(a=[0, 1, 2, 4], b=[6, _DAMAGED, *drawn(2)], c=drawn(2))
    yield job
    lay_out(a=[3, 1, 0], c=[], d=[12, *drawn(2)])
    yield job
    lay_out(e=[14, *drawn(1)])
    yield job | {"tasks": tasks | {"check": _LATER_TASK}, "run": job["run"] | {"update": True}}


def _columns(number):
    return {"hint": "pick Letter" if number % 2 else "pick Receipt", "order": _ORDERS[number % 8 // 2 * 2]}


def _picture(number):
    return picture(number)[: 60 if number == _DAMAGED else None]


def _tables(folder, name, numbers):
    (path := folder / "in" / f"{name}.parquet").unlink(missing_ok=True)
    if numbers:
        columns = {column: [_columns(number)[column] for number in numbers] for column in _columns(0)}
        write_shard(path, numbers, image=list(map(_picture, numbers)), **columns)


def _links(folder, name, numbers):
    """Tables of paths."""
    (path := folder / "in" / f"{name}.jsonl").unlink(missing_ok=True)
    _with_table(folder / "in" / name, numbers, path, "image", f"{name}/")


def _pictures(folder, name, numbers):
    """Folders of pictures, each with its table."""
    _with_table(folder / "in" / name, numbers, folder / "in" / name / "metadata.jsonl", "file_name", "")


def _with_table(pictures, numbers, table, column, prefix):
    shutil.rmtree(pictures, ignore_errors=True)
    for place, number in enumerate(numbers):
        pictures.mkdir(parents=True, exist_ok=True)
        (pictures / f"{place}.png").write_bytes(_picture(number))
        with table.open("a") as lines:
            print(json.dumps({column: f"{prefix}{place}.png", **_columns(number)}), file=lines)
