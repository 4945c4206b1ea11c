"""A column's values as a prompt sees them, with each class label's name beside its number."""

import json
from typing import Any

import pyarrow as pa

from pipeline.sources.labels import LABELS
from pipeline.tasks.values import Label


def labelled_values(field: pa.Field, column: pa.ChunkedArray) -> list[Any]:
    values = column.to_pylist()
    if note := (field.metadata or {}).get(LABELS):
        feature = json.loads(note)
        return [_named(value, feature) for value in values]
    return values


def _named(value: Any, feature: Any) -> Any:
    if isinstance(feature, list) and feature:
        feature = feature[0]
    if not isinstance(feature, dict):
        return value
    if isinstance(feature.get("_type"), str) and "feature" in feature:  # a list, or a record of lists
        return _named(value, feature["feature"])
    if isinstance(value, list):
        return [_named(item, feature) for item in value]
    if isinstance(value, dict):
        return {key: _named(item, feature.get(key)) for key, item in value.items()}
    if type(value) is int and isinstance(names := feature.get("names"), list) and value < len(names):
        return None if value < 0 else Label(value, str(names[value]))  # test splits hide their labels as -1
    return value
