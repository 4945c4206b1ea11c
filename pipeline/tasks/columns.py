"""A task's two output columns, from its stored settings and its answers."""

import json
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.io import tables
from pipeline.tasks.schema import typed_values

Settings = Mapping[str, Any]  # as Task.settings


def is_feature(task: Settings) -> bool:
    return bool(task.get("embedding") or task.get("hidden_states"))


def as_text(value: object) -> str | None:
    """A task's value, for a person to read."""
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def samples(task: Settings) -> int:
    return task.get("n", 1)


def task_columns(task: Settings, answers: pa.Table) -> tuple[pa.Array, pa.StructArray]:
    """`answers` has a row for each of a shard's rows, sample by sample, with each request's own error."""
    count = samples(task)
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
    if task.get("choices"):
        info["probabilities"] = _probabilities(task["choices"], tables.whole(answers["probabilities"]))
    if task.get("schema"):
        info["text"] = by_row(answers["text"].cast(pa.string()))
    if task.get("reasoning"):
        info["reasoning"] = by_row(answers["reasoning"].cast(pa.string()))
    if "reused_from" in answers.column_names:
        info["reused_from"] = merged("reused_from", pc.coalesce)
    info["error"] = public_errors(merged("error", tables.first_valid))
    return by_row(_values(task, answers)), pa.StructArray.from_arrays(list(info.values()), list(info))


def public_errors(errors: pa.Array | pa.ChunkedArray) -> pa.StructArray:
    errors = tables.whole(errors)
    fields = [pc.struct_field(errors, name) for name in ("code", "message")]
    return pa.StructArray.from_arrays(fields, ["code", "message"], mask=pc.is_null(errors))


def _values(task: Settings, answers: pa.Table) -> pa.Array:
    if is_feature(task):
        return _features(task, tables.whole(answers["vectors"]))
    text = tables.whole(pc.if_else(pc.is_null(answers["error"]), answers["text"], None).cast(pa.string()))
    return typed_values(task["schema"], text.to_pylist()) if task.get("schema") else text


def _features(task: Settings, vectors: pa.LargeListArray) -> pa.Array:
    """Stored as a flat list of vectors, layer by layer."""
    if task.get("embedding"):
        return pc.list_element(vectors, 0)
    if task["hidden_states"]["at"] == "last":
        return vectors
    layers = len(task["hidden_states"]["layers"])
    positions = np.repeat(pc.list_value_length(vectors).drop_null().to_numpy() // layers, layers)
    by_layer = pa.LargeListArray.from_arrays(np.cumsum([0, *positions]), vectors.flatten())
    present = vectors.is_valid().to_numpy(zero_copy_only=False)
    return pa.LargeListArray.from_arrays(np.cumsum([0, *present]) * layers, by_layer, mask=vectors.is_null())


def _probabilities(choices: list[str], shares: pa.ListArray) -> pa.MapArray:
    present = shares.is_valid().to_numpy(zero_copy_only=False)
    names = pa.array(choices, pa.string()).take(np.tile(np.arange(len(choices)), present.sum()))
    offsets = pa.array(np.concatenate([[0], present.cumsum()]) * len(choices), pa.int32())
    return pa.MapArray.from_arrays(offsets, names, shares.flatten(), mask=shares.is_null())
