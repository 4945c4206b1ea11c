"""Lance, through its own library. Each fragment is a file of the input."""

import functools
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import lance
import numpy as np
import pyarrow as pa

from pipeline.io import storage
from pipeline.io.keys import hash_values
from pipeline.sources import base
from pipeline.sources.base import Record, parent
from pipeline.sources.formats.columnar import ColumnarReader, cut_groups
from pipeline.sources.lakes.files import LiveFile, store_options

_ADDRESS = "_rowaddr"  # the fragment's number, then 32 bits for the row's place in it


def live_files(folder: str, log: list[str]) -> Iterator[LiveFile]:
    dataset = lance.dataset(folder, storage_options=store_options(folder))
    for fragment in dataset.get_fragments():
        detail = {"fragment": fragment.fragment_id, "at": dataset.version}
        mark = hash_values(str(fragment.metadata.to_json()), str(dataset.schema))
        yield LiveFile(storage.join(folder, "data", fragment.metadata.files[0].path), detail, mark)


class LanceReader(ColumnarReader):
    """`detail` names the `fragment`, and the version of the table that it was listed `at`."""

    @property
    def folder(self) -> str:
        return parent(parent(self.uri))

    @functools.cached_property
    def schema(self) -> pa.Schema:
        with _as_storage_faults():
            schema = self._scanner().projected_schema
            return schema.with_metadata(self._dataset.schema.metadata or {})

    def split(self) -> list[dict[str, int]]:
        with _as_storage_faults():
            rows = self._fragment.physical_rows
            size = sum(file.file_size_bytes or 0 for file in self._fragment.metadata.files)
        step = max(1, rows * base.SHARD_BYTES // max(size, 1))
        counts = (min(step, rows - start) for start in range(0, rows, step))
        return cut_groups((count, size * count // rows) for count in counts)

    def _read(self, columns: list[str] | None, places: Sequence[int] | None) -> Generator[Record, None, None]:
        with _as_storage_faults():
            live = self._live
            chosen = np.flatnonzero(
                np.isin(live, self._own_places(self._fragment.physical_rows) if places is None else places)
            )
            columns = [name for name in self.schema.names if columns is None or name in columns]
            # Rows that lie far apart are scanned apart, so that the pictures between them are not read.
            for run in filter(len, np.split(chosen, np.flatnonzero(np.diff(chosen) > self._batch_rows) + 1)):
                at, wanted = int(run[0]), set(run.tolist())
                scanner = self._scanner(
                    columns=columns,
                    offset=at,
                    limit=int(run[-1]) + 1 - at,
                    with_row_address=True,
                    batch_size=self._batch_rows,
                    batch_readahead=2,
                )
                for batch in scanner.to_batches():
                    offsets = [offset for offset in range(at, at + len(batch)) if offset in wanted]
                    for record in self._rows(batch.drop_columns(_ADDRESS), at, offsets):
                        # A row keeps its number when rows before it are deleted.
                        record.row = record.place = int(live[record.place])
                        record.label = f"row {record.row}"
                        yield record
                    at += len(batch)

    @functools.cached_property
    def _dataset(self) -> lance.LanceDataset:
        return lance.dataset(self.folder, version=self.detail["at"], storage_options=store_options(self.uri))

    @functools.cached_property
    def _fragment(self) -> Any:
        return self._dataset.get_fragment(self.detail["fragment"])

    @functools.cached_property
    def _live(self) -> np.ndarray:
        """The places of the rows that are not deleted."""
        addresses = self._scanner(columns=[], with_row_address=True).to_table()[_ADDRESS].to_numpy()
        return (addresses & 0xFFFFFFFF).astype(np.int64)

    def _scanner(self, **options: Any) -> Any:
        return self._fragment.scanner(blob_handling="all_binary", **options)


@contextmanager
def _as_storage_faults() -> Iterator[None]:
    """The library raises the same types for a broken file and for an outage, and neither may pass for the end."""
    try:
        yield
    except (ValueError, OSError, RuntimeError, pa.ArrowException) as error:
        raise storage.StorageError(storage.redact(str(error))[:300]) from None
