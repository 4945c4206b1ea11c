"""What the formats that are read as Arrow batches share."""

import bisect
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from pipeline.config.names import find_column
from pipeline.errors import RowError
from pipeline.sources import base
from pipeline.sources.base import Damage, Reader, Record
from pipeline.sources.columns import holds_bytes, item_type, with_constants
from pipeline.sources.roles import EMBEDDED, MOST_HEAD_ROWS, OTHER, gather_evidence, media_rank

_BATCH_ROWS = 1024
_MEDIA_BATCH_ROWS = 64  # a dictionary page can make a row group's stored size say nothing of its real one


class ArrowRow(Mapping[str, Any]):
    """One row of a batch. A cell becomes a Python value only when it is asked for."""

    __slots__ = ("_cells", "_columns", "batch", "index")

    def __init__(self, batch: pa.RecordBatch, columns: dict[str, pa.Array], index: int) -> None:
        self.batch = batch
        self.index = index
        self._columns = columns
        self._cells: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._cells:
            try:
                self._cells[name] = self._columns[name][self.index].as_py()
            except (ValueError, OverflowError) as error:
                raise RowError("bad_row", f"its {name} cannot be read ({str(error)[:80]})") from None
        return self._cells[name]

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


class ColumnarReader(Reader):
    @property
    @abstractmethod
    def schema(self) -> pa.Schema:
        """The file's columns, with its metadata."""

    @abstractmethod
    def _read(self, columns: list[str] | None, places: Sequence[int] | None) -> Generator[Record, None, None]:
        """The rows at these rising places, or else all of the piece's, with at least these columns."""

    def records(self, places: Sequence[int] | None = None) -> Generator[Record, None, None]:
        if places is None:
            return self._read(None, None)
        names = tuple(self.column_names(()))
        columns = self.roles.among(names)
        needed = {*columns.media, *columns.texts, self.config.id and find_column(self.config.id, names)}
        return self._read([name for name in names if name in needed], places)

    def column_names(self, needed: Collection[str]) -> Collection[str]:
        return self.empty_columns().column_names

    def empty_columns(self) -> pa.Table:
        batch = pa.record_batch([pa.nulls(0, field.type) for field in self.schema], names=self.schema.names)
        batch = batch.replace_schema_metadata(self.schema.metadata)
        return pa.Table.from_batches([self._add_partitions(batch)])

    def find_evidence(self) -> dict[str, str]:
        evidence, unclear = {}, []
        for field in self.schema:
            item = item_type(field.type)
            if holds_bytes(item) and (media_rank(field.name) or _is_file_struct(item)):
                evidence[field.name] = EMBEDDED
            elif holds_bytes(item) or pa.types.is_struct(item) or "string" in str(item):
                unclear.append(field.name)
            elif not pa.types.is_null(item):
                evidence[field.name] = OTHER
        if EMBEDDED in evidence.values():
            unclear = [name for name in unclear if media_rank(name)]
        start = self.detail.get("start", 0)
        head = base.intact(self._read(unclear, range(start, start + MOST_HEAD_ROWS))) if unclear else ()
        return evidence | gather_evidence((record.values for record in head), self.opened)

    @property
    def _batch_rows(self) -> int:
        heavy = any(holds_bytes(field.type) or media_rank(field.name) for field in self.schema)
        return _MEDIA_BATCH_ROWS if heavy else _BATCH_ROWS

    def _own_places(self, rows: int) -> range:
        """Those of this piece, in a file of that many rows."""
        start = self.detail.get("start", 0)
        return range(start, start + self.detail.get("rows", rows))

    def _rows(self, batch: pa.RecordBatch, first: int, rows: Sequence[int]) -> Iterator[Record]:
        batch, errors = _without_bad_text(self._add_partitions(batch))
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        for row in rows:
            values = ArrowRow(batch, columns, row - first)
            yield Record(self.source, row, row, values, f"row {row}", errors.get(row - first))

    def _add_partitions(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        own = self.schema.names
        return with_constants(batch, {key: value for key, value in self.partitions.items() if key not in own})


def with_unique_names(schema: pa.Schema) -> pa.Schema:
    if twice := [name for name, count in Counter(schema.names).items() if count > 1]:
        raise Damage(f"it has two columns named {twice[0]!r}")
    return schema


def cut_groups(groups: Iterable[tuple[int, int]]) -> list[dict[str, int]]:
    """Pieces of about a shard each, given the row count and bytes of each stretch that is stored as one."""
    pieces = [{"start": 0, "rows": 0, "size": 0}]
    first = 0
    for rows, size in groups:
        # A piece that starts inside a group must decode what comes before it, so only light ones are cut.
        step = base.SHARD_ROWS if size <= base.SHARD_BYTES else rows
        for start in range(first, first + rows, step):
            count = min(step, first + rows - start)
            share = size * count // rows
            last = pieces[-1]
            if last["rows"] + count > 1.25 * base.SHARD_ROWS or last["size"] + share > 1.25 * base.SHARD_BYTES:
                pieces.append({"start": start, "rows": count, "size": share})
            else:
                last.update(rows=last["rows"] + count, size=last["size"] + share)
        first += rows
    return [piece for piece in pieces if piece["rows"]]


def _without_bad_text(batch: pa.RecordBatch) -> tuple[pa.RecordBatch, dict[int, RowError]]:
    """Arrow reads text that is not UTF-8 without complaint, and it would make the output unreadable."""
    errors = {}
    for at, name in enumerate(batch.schema.names):
        try:
            batch[at].validate(full=True)
        except pa.ArrowInvalid:
            values = []
            for index, cell in enumerate(batch[at]):
                try:
                    values.append(cell.as_py())
                except UnicodeDecodeError:
                    values.append(None)
                    errors[index] = RowError("bad_row", f"its {name} is not valid UTF-8")
            batch = batch.set_column(at, batch.field(at), pa.array(values, batch[at].type))
    return batch, errors


def _is_file_struct(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0


def between(places: Sequence[int], start: int, stop: int) -> Sequence[int]:
    return places[bisect.bisect_left(places, start) : bisect.bisect_left(places, stop)]
