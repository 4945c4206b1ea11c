"""A task's two output columns, from its stored settings and its answers."""

import json
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.io import tables
from pipeline.tasks.attempts import attempts, last_attempts, samples, were_skipped
from pipeline.tasks.kinds import kind_of
from pipeline.tasks.task import Settings


def as_text(value: object) -> str | None:
    """A task's value, for a person to read."""
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def slots(task: Settings) -> int:
    """How many of a shard's requests belong to each row."""
    return attempts(task) * samples(task)


def by_task(tasks: Mapping[str, Settings], table: pa.Table) -> dict[str, pa.Table]:
    """Each task's part of a shard's requests, or of their outcomes."""
    rows, start, parts = len(table) // max(1, sum(map(slots, tasks.values()))), 0, {}
    for name, task in tasks.items():
        parts[name] = table.slice(start, slots(task) * rows)
        start += slots(task) * rows
    return parts


def task_columns(task: Settings, outcomes: pa.Table) -> tuple[pa.Array, pa.StructArray]:
    """`outcomes` has a row for each of a shard's rows, sample by sample and then attempt by attempt."""
    kind, count, answers = kind_of(task), samples(task), last_attempts(task, outcomes)
    rows = len(answers) // count
    skipped = were_skipped(answers.slice(0, rows))
    parts = [answers.slice(sample * rows, rows) for sample in range(count)]

    def by_row(values: pa.Array | pa.ChunkedArray) -> pa.Array:
        values = tables.whole(values)
        if count == 1:
            return values
        order = np.arange(len(values)).reshape(count, rows).T.ravel()
        return pa.ListArray.from_arrays(np.arange(rows + 1) * count, values.take(order), mask=pa.array(skipped))

    def merged(name: str, merge: Any) -> pa.Array:
        return tables.whole(reduce(merge, (part[name] for part in parts)))

    info = {
        "finish_reason": merged("finish_reason", pc.min_element_wise),  # "length" if any sample was cut
        "prompt_tokens": merged("prompt_tokens", pc.max_element_wise),
        "completion_tokens": merged("completion_tokens", lambda a, b: pc.coalesce(pc.add(a, b), a, b)),
    }
    info |= {name: by_row(values) for name, values in kind.info_fields(task, answers).items()}
    if task.get("reasoning"):
        info["reasoning"] = by_row(answers["reasoning"].cast(pa.string()))
    if task.get("retry"):
        made = pc.add(merged("attempt", pc.max_element_wise), 1)
        info["attempts"] = pc.if_else(merged("asked", pc.or_), made, 0).cast(pa.int32())
    if task.get("cascade"):
        info["escalated"] = tables.whole(pc.if_else(answers["asked"], pc.equal(answers["attempt"], 1), None))
    if "reused_from" in answers.column_names:
        info["reused_from"] = merged("reused_from", pc.coalesce)
    info["error"] = public_errors(merged("error", tables.first_valid))
    return by_row(kind.column(task, answers)), pa.StructArray.from_arrays(list(info.values()), list(info))


def public_errors(errors: pa.Array | pa.ChunkedArray) -> pa.StructArray:
    errors = tables.whole(errors)
    fields = [pc.struct_field(errors, name) for name in ("code", "message")]
    return pa.StructArray.from_arrays(fields, ["code", "message"], mask=pc.is_null(errors))
