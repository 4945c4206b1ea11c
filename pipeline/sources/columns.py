"""Types for the user's columns: inferred from JSON values, and unified between shards without loss."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from pipeline.errors import ConfigError
from pipeline.io.schemas import USER_PREFIX

# Notes in a field's metadata, for `unify_columns`.
_INFERRED = b"mmpipe.inferred"  # the format declares no type, so text may stand in when shards disagree
_WIDE = b"mmpipe.wide"  # holds integers that a float cannot
_EXACT_IN_FLOAT = 2**53
_MAX_FIELDS = 256  # objects with more keys than this are maps, not records


class _Mixed(Exception):
    pass


def build_column(name: str, values: list[Any], declared: pa.DataType | None) -> tuple[pa.Field, pa.Array]:
    """Values of mixed types become text: strings as they are, and the others as JSON."""
    try:
        if declared is not None:
            return pa.field(name, declared), pa.array(values, declared)
        array = pa.array(values, _infer(values))
    except (_Mixed, pa.ArrowException, OverflowError):
        array = _as_text(values)
    return pa.field(name, array.type, metadata={_INFERRED: b""}), array


def note_wide_integers(field: pa.Field, column: pa.ChunkedArray) -> pa.Field:
    field = field.with_nullable(True)
    return field.with_metadata({**(field.metadata or {}), _WIDE: b""}) if _is_wide(column.chunks) else field


def unify_columns(schemas: Mapping[str, pa.Schema]) -> pa.Schema:
    """One schema that holds every shard's columns, in the order first seen."""
    found: dict[str, dict[tuple[pa.DataType, bool, bool], str]] = {}
    for shard, schema in schemas.items():
        for field in schema:
            notes = field.metadata or {}
            found.setdefault(field.name, {}).setdefault((field.type, _INFERRED in notes, _WIDE in notes), shard)
    fields = []
    for name, variants in found.items():
        inferred = all(inferred or pa.types.is_null(kind) for kind, inferred, _ in variants)
        wide = any(wide for _, _, wide in variants)
        merged, first = pa.null(), ""
        for (kind, _, _), shard in variants.items():
            try:
                merged, first = _widen(merged, kind, wide), shard if pa.types.is_null(merged) else first
            except _Mixed:
                if not inferred:
                    raise ConfigError(
                        f"Column {name.removeprefix(USER_PREFIX)!r} is {merged} in {first} but {kind} in "
                        f"{shard}: make them agree, or leave one out with input.exclude."
                    ) from None
                merged = pa.string()
                break
        notes = {note: b"" for note, holds in ((_INFERRED, inferred), (_WIDE, wide)) if holds}
        fields.append(pa.field(name, merged, metadata=notes or None))
    return pa.schema(fields)


def conform_columns(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table with exactly the schema's columns. Those that it lacks are null."""
    columns = []
    own = dict(zip(table.column_names, table.columns, strict=True))
    for field in schema:
        if (column := own.get(field.name)) is None:
            columns.append(pa.chunked_array([pa.nulls(len(table), field.type)]))
            continue
        try:
            columns.append(column if column.type == field.type else _cast(column, field.type))
        except (pa.ArrowException, OverflowError) as error:
            name = field.name.removeprefix(USER_PREFIX)
            raise ConfigError(f"Column {name!r} cannot be {field.type} in every file ({error}).") from None
    return pa.Table.from_arrays(columns, schema=schema) if columns else table.select([])


def with_constants(batch: pa.RecordBatch, constants: Mapping[str, str | None]) -> pa.RecordBatch:
    """The batch, with a column of text for each name that it lacks."""
    for name, value in constants.items():
        if name not in batch.schema.names:
            batch = batch.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(batch)))
    return batch


def item_type(kind: pa.DataType) -> pa.DataType:
    """The type under any lists, dictionaries and extensions."""
    while True:
        if isinstance(kind, pa.BaseExtensionType):
            kind = kind.storage_type
        elif _is_list(kind) or pa.types.is_dictionary(kind):
            kind = kind.value_type
        else:
            return kind


def holds_bytes(kind: pa.DataType) -> bool:
    kind = item_type(kind)
    if pa.types.is_struct(kind):
        return any(holds_bytes(field.type) for field in kind)
    return _is_bytes(kind)


def _infer(values: Sequence[Any]) -> pa.DataType:
    values = [value for value in values if value is not None]
    kinds = set(map(type, values))
    if not kinds:
        return pa.null()
    if kinds == {list}:
        return pa.list_(_infer([item for value in values for item in value]))
    if kinds == {dict}:
        keys = dict.fromkeys(key for value in values for key in value)
        if 0 < len(keys) <= _MAX_FIELDS:
            return pa.struct([(key, _infer([value.get(key) for value in values])) for key in keys])
    if kinds == {int}:
        return pa.uint64() if max(values) >= 2**63 else pa.int64()
    if kinds in ({float}, {int, float}):
        return pa.float64()  # Arrow refuses an integer that this would round
    for kind, simple in ((str, pa.string()), (bool, pa.bool_()), (bytes, pa.binary())):
        if kinds == {kind}:
            return simple
    raise _Mixed


def _as_text(values: Sequence[Any]) -> pa.Array:
    texts = [
        value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        for value in values
    ]
    return pa.array(texts, pa.string())


def _is_wide(arrays: Sequence[pa.Array]) -> bool:
    for array in arrays:
        if pa.types.is_struct(array.type) and _is_wide(array.flatten()):
            return True
        if _is_list(array.type) and _is_wide([array.flatten()]):
            return True
        if array.type in (pa.int64(), pa.uint64()) and array.null_count < len(array):
            values = array.drop_null().to_numpy()
            if int(values.max()) > _EXACT_IN_FLOAT or int(values.min()) < -_EXACT_IN_FLOAT:
                return True
    return False


def _widen(left: pa.DataType, right: pa.DataType, wide: bool) -> pa.DataType:
    types = pa.types
    both = (left, right)
    if left == right or types.is_null(right):
        return left
    if types.is_null(left):
        return right
    if any(map(types.is_dictionary, both)):
        left, right = (kind.value_type if types.is_dictionary(kind) else kind for kind in both)
        return _widen(left, right, wide)
    if all(map(_is_text, both)):
        return pa.large_string()
    if all(map(_is_bytes, both)):
        return pa.large_binary()
    if all(map(_is_list, both)):
        make = pa.large_list if any(map(types.is_large_list, both)) else pa.list_
        return make(_widen(left.value_type, right.value_type, wide))
    if all(map(types.is_struct, both)):
        fields: dict[str, pa.DataType] = {}
        for field in (*left, *right):
            fields[field.name] = _widen(fields.get(field.name, pa.null()), field.type, wide)
        return pa.struct(fields)
    numbers = all(types.is_integer(kind) or types.is_floating(kind) for kind in both)
    if numbers and any(map(types.is_floating, both)):
        if wide and any(map(types.is_integer, both)):
            raise _Mixed
        return pa.float64()
    if numbers and wide and pa.uint64() in both and any(map(types.is_signed_integer, both)):
        raise _Mixed
    alike = (types.is_decimal, types.is_timestamp, types.is_duration, types.is_time, types.is_date)
    if numbers or any(all(map(test, both)) for test in alike):
        try:
            schemas = [pa.schema([("", kind)]) for kind in both]
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except pa.ArrowException:
            pass
    raise _Mixed


def _cast(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    if pa.types.is_null(column.type):
        return pa.chunked_array([pa.nulls(len(column), kind)])
    if _is_text(kind) and not _is_text(column.type) and not pa.types.is_dictionary(column.type):
        return _as_text(column.to_pylist()).cast(kind)
    return column.cast(kind)


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _is_bytes(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
