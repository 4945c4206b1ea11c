"""Gather the user's columns for the output: exact, but without media bytes or signed query strings."""

from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa

from pipeline.sources import cells
from pipeline.sources.base import Damage, Reader
from pipeline.sources.columns import build_column, holds_bytes, item_type, note_wide_integers
from pipeline.sources.formats.columnar import ArrowRow
from pipeline.sources.labels import note_labels
from pipeline.sources.roles import is_prompt
from pipeline.sources.rows import conversations

MAX_COLUMNS = 4096


class Passthrough:
    def __init__(self, reader: Reader, keep_media: bool) -> None:
        self._reader = reader
        self._keep_media = keep_media
        self._rows: list[dict[str, Any]] = []
        self._tables: list[pa.Table] = []
        self._batch: pa.RecordBatch | None = None
        self._indices: list[int] = []
        self._emptied: set[str] = set()  # columns that are left out if nothing remains in them

    def add(self, values: Mapping[str, Any], contents: Mapping[str, bytes]) -> None:
        if isinstance(values, ArrowRow):
            if values.batch is not self._batch:
                self._flush()
                self._batch = values.batch
            self._indices.append(values.index)
            return
        row = dict(values)
        for name, strip in self._strippers(tuple(row)).items():
            row[name] = strip(row[name], self._keep_media)
            if row[name] is None and values[name] is not None:
                self._emptied.add(name)
        for name, data in contents.items():
            row[f"{name}_bytes" if name in row else name] = data
        self._rows.append(row)

    def take(self) -> pa.Table:
        """The rows added since the last call. It has no rows if it has no columns."""
        self._flush()
        if self._tables:
            table = note_labels(pa.concat_tables(self._tables))
        elif self._rows:
            table = self._infer_table()
        else:
            declared = self._reader.empty_columns()
            table = pa.table({}) if declared is None else self._strip_table(declared)
        self._tables, self._rows = [], []
        kept = [
            (note_wide_integers(field, column), column)
            for field, column in zip(table.schema, table.columns, strict=True)
            if field.name not in self._emptied or column.null_count < len(column)
        ]
        return pa.Table.from_arrays([column for _, column in kept], schema=pa.schema(field for field, _ in kept))

    def _strippers(self, names: tuple[str, ...]) -> dict[str, Callable[[Any, bool], Any]]:
        columns = self._reader.roles.among(names)
        return {name: _strip_text(name) for name in columns.texts} | dict.fromkeys(columns.media, cells.strip)

    def _infer_table(self) -> pa.Table:
        names = dict.fromkeys(name for row in self._rows for name in row)
        if len(names) > MAX_COLUMNS:
            raise Damage(f"its rows have {len(names):,} different keys, and at most {MAX_COLUMNS:,} are read")
        types = self._reader.types
        built = [build_column(name, [row.get(name) for row in self._rows], types.get(name)) for name in names]
        return pa.Table.from_arrays([array for _, array in built], schema=pa.schema(field for field, _ in built))

    def _flush(self) -> None:
        if self._batch is not None:
            whole = pa.Table.from_batches([self._batch])
            first, count = self._indices[0], len(self._indices)
            if self._indices == list(range(first, first + count)):
                self._tables.append(self._strip_table(whole.slice(first, count)))
            else:  # not every type can be taken by index
                rows = pa.concat_tables(whole.slice(index, 1) for index in self._indices)
                self._tables.append(self._strip_table(rows).combine_chunks())
        self._batch, self._indices = None, []

    def _strip_table(self, table: pa.Table) -> pa.Table:
        for name, strip in self._strippers(tuple(table.column_names)).items():
            at, column = table.column_names.index(name), table[name]
            if strip is cells.strip and holds_bytes(column.type) and not self._keep_media:
                table = table.remove_column(at)
                if (paths := _paths_of(column)) is not None and f"{name}_path" not in table.column_names:
                    table = table.add_column(at, f"{name}_path", self._strip_column(name, paths, strip))
                    self._emptied.add(f"{name}_path")
            else:
                table = table.set_column(at, pa.field(name, column.type), self._strip_column(name, column, strip))
        return table

    def _strip_column(self, name: str, column: pa.ChunkedArray, strip: Callable[[Any, bool], Any]) -> Any:
        try:
            values = column.to_pylist()
        except (ValueError, OverflowError):  # those rows are errors already
            return column
        stripped = [strip(value, self._keep_media) for value in values]
        if stripped == values:
            return column
        self._emptied.add(name)
        return pa.array(stripped, column.type)


def _strip_text(name: str) -> Callable[[Any, bool], Any]:
    def strip(value: Any, keep_media: bool) -> Any:
        return value if isinstance(value, str) and is_prompt(name) else conversations.strip(value, keep_media)

    return strip


def _paths_of(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """The `path` of each {bytes, path}, or list of them."""
    item = item_type(column.type)
    if not pa.types.is_struct(item) or item.get_field_index("path") < 0:
        return None
    field = item.field("path")
    if column.type == item:
        return column.flatten()[item.get_field_index("path")]
    if column.type not in (pa.list_(item), pa.large_list(item)):
        return None
    rows = column.cast(pa.large_list(pa.struct([field]))).to_pylist()
    paths = [[each and each["path"] for each in row or ()] for row in rows]
    return pa.chunked_array([[row if any(row) else None for row in paths]], pa.list_(field.type))
