"""Parquet, in batches of bounded size however large its row groups are."""

import bisect
import functools
import mmap
import threading
from collections import Counter
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline import storage
from pipeline.errors import RowError
from pipeline.sources import base
from pipeline.sources.base import Damage, Reader, Record
from pipeline.sources.columns import holds_bytes, item_type
from pipeline.sources.names import find_column
from pipeline.sources.roles import EMBEDDED, MOST_HEAD_ROWS, OTHER, gather_evidence, media_rank

_BATCH_BYTES = 16 << 20
_BATCH_ROWS = 1024
_MEDIA_BATCH_ROWS = 64  # a dictionary page can make a row group's stored size say nothing of its real one
_READ_BYTES = 1 << 20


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


class ParquetReader(Reader):
    @functools.cached_property
    def _file(self) -> pq.ParquetFile:
        source = self.resources.enter_context(storage.open_file(self.uri, 1 << 16))
        buffer = _READ_BYTES if storage.is_local(self.uri) else 8 * _READ_BYTES
        file = pq.ParquetFile(source, buffer_size=buffer, pre_buffer=False, page_checksum_verification=True)
        if twice := [name for name, count in Counter(file.schema_arrow.names).items() if count > 1]:
            raise Damage(f"it has two columns named {twice[0]!r}")
        return file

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
        schema = self._file.schema_arrow
        batch = pa.record_batch([pa.nulls(0, field.type) for field in schema], names=schema.names)
        return pa.Table.from_batches([self._add_partitions(batch)])

    def find_evidence(self) -> dict[str, str]:
        evidence, unclear = {}, []
        for field in self._file.schema_arrow:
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
        return evidence | gather_evidence(record.values for record in head)

    def split(self) -> list[dict[str, int]]:
        pieces = [{"start": 0, "rows": 0, "size": 0}]
        for _, first, rows, size in self._groups():
            # A piece that starts inside a row group must decode what comes before it, so only light ones are cut.
            step = base.SHARD_ROWS if size <= base.SHARD_BYTES else rows
            for start in range(first, first + rows, step):
                count = min(step, first + rows - start)
                share = size * count // rows
                last = pieces[-1]
                if last["rows"] + count > 1.25 * base.SHARD_ROWS or last["size"] + share > 1.25 * base.SHARD_BYTES:
                    pieces.append({"start": start, "rows": count, "size": share})
                else:
                    last.update(rows=last["rows"] + count, size=last["size"] + share)
        return [piece for piece in pieces if piece["rows"]]

    def _groups(self) -> Iterator[tuple[int, int, int, int]]:
        """Each row group's number, first row, row count and bytes."""
        metadata = self._file.metadata
        first = 0
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            if group.num_rows:
                yield number, first, group.num_rows, group.total_byte_size
            first += group.num_rows

    def _read(self, columns: list[str] | None, places: Sequence[int] | None) -> Generator[Record, None, None]:
        schema = self._file.schema_arrow
        if places is None:
            start = self.detail.get("start", 0)
            places = range(start, start + self.detail.get("rows", self._file.metadata.num_rows))
        if columns is not None:
            columns = [name for name in columns if name in schema.names]
        heavy = any(holds_bytes(field.type) or media_rank(field.name) for field in schema)
        faults = []
        for number, first, rows, size in self._groups():
            if not (wanted := _between(places, first, first + rows)):
                continue
            count = min(_BATCH_BYTES * rows // max(size, 1) + 1, _MEDIA_BATCH_ROWS if heavy else _BATCH_ROWS)
            try:
                for batch in self._batches(number, size, count, columns):
                    yield from self._rows(batch, first, _between(wanted, first, first + len(batch)))
                    first += len(batch)
                    if first > wanted[-1]:
                        break
                else:
                    faults.append(f"row group {number} ends early, at row {first}")
            except base.READ_FAULTS as error:
                if not base.is_damage(error):
                    raise
                faults.append(f"row group {number} is unreadable from row {first} ({str(error).strip()[:120]})")
        if faults:
            raise Damage("; ".join(faults[:3]))

    def _batches(self, group: int, size: int, count: int, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
        if size <= base.SHARD_BYTES or not storage.is_local(self.uri):
            yield from self._file.iter_batches(count, [group], columns, use_threads=False)
            return
        # Writers put up to 1,024 pictures in a page, and Arrow's buffered reading holds it three more times.
        with open(self.uri, "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        source = pq.ParquetFile(
            pa.BufferReader(mapped), metadata=self._file.metadata, pre_buffer=False, page_checksum_verification=True
        )
        with _unmapping(mapped):
            for batch in source.iter_batches(count, [group], columns, use_threads=False):
                pa.default_memory_pool().release_unused()
                yield batch

    def _rows(self, batch: pa.RecordBatch, first: int, rows: Sequence[int]) -> Iterator[Record]:
        batch, errors = _without_bad_text(self._add_partitions(batch))
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        for row in rows:
            values = ArrowRow(batch, columns, row - first)
            yield Record(self.source, row, row, values, f"row {row}", errors.get(row - first))

    def _add_partitions(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        for name, value in self.partitions.items():
            if name not in self._file.schema_arrow.names:
                batch = batch.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(batch)))
        return batch


@contextmanager
def _unmapping(mapped: mmap.mmap) -> Iterator[None]:
    """Hands the file's pages back as they are read, even in the middle of one call."""

    def sweep() -> None:
        while not ended.wait(0.02):
            mapped.madvise(mmap.MADV_DONTNEED)

    ended = threading.Event()
    threading.Thread(target=sweep, name="mmpipe-unmap", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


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


def _between(places: Sequence[int], start: int, stop: int) -> Sequence[int]:
    return places[bisect.bisect_left(places, start) : bisect.bisect_left(places, stop)]
