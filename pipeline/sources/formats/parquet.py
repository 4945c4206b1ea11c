"""Parquet, in batches of bounded size however large its row groups are."""

import functools
import mmap
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.io import storage
from pipeline.sources import base
from pipeline.sources.base import Damage, Record
from pipeline.sources.formats.changes import Changes
from pipeline.sources.formats.columnar import ColumnarReader, between, cut_groups, with_unique_names

_BATCH_BYTES = 16 << 20
_READ_BYTES = 1 << 20


class ParquetReader(ColumnarReader):
    @functools.cached_property
    def _file(self) -> pq.ParquetFile:
        source = self.resources.enter_context(storage.open_file(self.uri, 1 << 16))
        buffer = _READ_BYTES if storage.is_local(self.uri) else 8 * _READ_BYTES
        return pq.ParquetFile(source, buffer_size=buffer, pre_buffer=False, page_checksum_verification=True)

    @functools.cached_property
    def _changes(self) -> Changes:
        return Changes(**self.detail.get("changes", {}))

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return with_unique_names(self._changes.apply_to_schema(self._file.schema_arrow))

    def split(self) -> list[dict[str, int]]:
        return cut_groups((rows, size) for _, _, rows, size in self._groups())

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
        changes = self._changes
        places = changes.live(self._own_places(self._file.metadata.num_rows) if places is None else places)
        if columns is not None:
            columns = [field.name for field in self._file.schema_arrow if changes.name_of(field) in columns]
        most = self._batch_rows
        faults = []
        for number, first, rows, size in self._groups():
            if not (wanted := between(places, first, first + rows)):
                continue
            count = min(_BATCH_BYTES * rows // max(size, 1) + 1, most)
            try:
                for batch in self._batches(number, size, count, columns):
                    yield from self._rows(changes.apply(batch), first, between(wanted, first, first + len(batch)))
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
