"""A task's two output columns, from its stored settings and its answers."""

import json
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.io import tables
from pipeline.tasks.kinds import kind_of
from pipeline.tasks.task import Settings


def as_text(value: object) -> str | None:
    """A task's value, for a person to read."""
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def samples(task: Settings) -> int:
    return task.get("n", 1)


def task_columns(task: Settings, answers: pa.Table) -> tuple[pa.Array, pa.StructArray]:
    """`answers` has a row for each of a shard's rows, sample by sample, with each request's own error."""
    kind, count = kind_of(task), samples(task)
    rows = len(answers) // count
    parts = [answers.slice(sample * rows, rows) for sample in range(count)]

    def by_row(values: pa.Array | pa.ChunkedArray) -> pa.Array:
        values = tables.whole(values)
        if count == 1:
            return values
        order = np.arange(len(values)).reshape(count, rows).T.ravel()
        return pa.ListArray.from_arrays(np.arange(rows + 1) * count, values.take(order))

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
    if "reused_from" in answers.column_names:
        info["reused_from"] = merged("reused_from", pc.coalesce)
    info["error"] = public_errors(merged("error", tables.first_valid))
    return by_row(kind.column(task, answers)), pa.StructArray.from_arrays(list(info.values()), list(info))


def public_errors(errors: pa.Array | pa.ChunkedArray) -> pa.StructArray:
    errors = tables.whole(errors)
    fields = [pc.struct_field(errors, name) for name in ("code", "message")]
    return pa.StructArray.from_arrays(fields, ["code", "message"], mask=pc.is_null(errors))
