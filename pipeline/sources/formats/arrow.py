"""Arrow files and streams, as Feather and the `save_to_disk` of Hugging Face's `datasets` write them."""

import functools
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager

import pyarrow as pa

from pipeline.io import storage
from pipeline.sources.base import Record
from pipeline.sources.formats.columnar import ColumnarReader, between, cut_groups, with_unique_names


class ArrowReader(ColumnarReader):
    @functools.cached_property
    def schema(self) -> pa.Schema:
        with self._open() as reader:
            return with_unique_names(reader.schema)

    def split(self) -> list[dict[str, int]]:
        if not storage.is_local(self.uri):  # each piece would download all that comes before it
            return []
        return cut_groups((len(batch), batch.nbytes) for batch in self._batches() if len(batch))

    def _read(self, columns: list[str] | None, places: Sequence[int] | None) -> Generator[Record, None, None]:
        places = self._own_places(sys.maxsize) if places is None else places
        first, step = 0, self._batch_rows
        with closing(self._batches()) as batches:
            for batch in batches:
                for start in range(0, len(batch), step):
                    part = batch.slice(start, step)
                    if wanted := between(places, first, first + len(part)):
                        kept = [name for name in part.schema.names if columns is None or name in columns]
                        yield from self._rows(part.select(kept), first, wanted)
                    first += len(part)
                if not places or first > places[-1]:
                    return

    def _batches(self) -> Generator[pa.RecordBatch, None, None]:
        with self._open() as reader:
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                yield from map(reader.get_batch, range(reader.num_record_batches))
            else:
                yield from reader

    @contextmanager
    def _open(self) -> Iterator[pa.ipc.RecordBatchFileReader | pa.ipc.RecordBatchStreamReader]:
        # Mapped, so that the batches before a piece are passed over without being read.
        with pa.memory_map(self.uri) if storage.is_local(self.uri) else storage.open_file(self.uri, 8 << 20) as file:
            is_file = file.read(6) == b"ARROW1"
            file.seek(0)
            yield pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)
