"""Small operations on Arrow tables and the Parquet files that hold them."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.errors import MmpipeError
from pipeline.io import storage

Item = TypeVar("Item")
Result = TypeVar("Result")

_NOTE = b"mmpipe"


class DamagedFile(MmpipeError):
    """A Parquet file of our own cannot be parsed."""

    def __init__(self, uri: str) -> None:
        super().__init__(uri)
        self.uri = uri

    def __str__(self) -> str:
        return f"{self.uri} is damaged: delete it and run the job again, which redoes what it held."


@contextmanager
def open_parquet(uri: str) -> Iterator[pq.ParquetFile]:
    with storage.open_file(uri) as file:
        try:
            yield pq.ParquetFile(file)
        except (pa.ArrowInvalid, OSError) as error:
            # Arrow reports bad data as a bare OSError too. A failure of storage has a type or a number.
            if isinstance(error, OSError) and (type(error) is not OSError or error.errno):
                raise
            raise DamagedFile(uri) from None


def to_parquet(table: pa.Table, note: object = None, row_group_size: int | None = None) -> bytes:
    """`note` is any JSON value, kept in the file's footer."""
    if note is not None:
        table = table.replace_schema_metadata({_NOTE: json.dumps(note)})
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", row_group_size=row_group_size)
    return sink.getvalue().to_pybytes()


def read_table(uri: str, columns: Sequence[str] | None = None) -> pa.Table:
    with open_parquet(uri) as parquet:
        return parquet.read(columns)


def read_note(uri: str) -> Any:
    """The note in a file's footer, or None if there is no such file."""
    try:
        with open_parquet(uri) as parquet:
            return note_of(parquet.schema_arrow)
    except FileNotFoundError:
        return None


def note_of(schema: pa.Schema) -> Any:
    return json.loads(schema.metadata[_NOTE])


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map over items whose cost is mostly storage latency."""
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, items))


def whole(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def first_valid(first: pa.ChunkedArray, second: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(pc.is_valid(first), first, second)


def with_column(table: pa.Table, name: str, values: Any) -> pa.Table:
    """Replace a column, or add it."""
    column = pa.array(values) if isinstance(values, np.ndarray) else values
    if name in table.column_names:
        return table.set_column(table.column_names.index(name), name, column)
    return table.append_column(name, column)


def first_of_each(table: pa.Table, column: str) -> pa.Table:
    """Keep the first row for each value of a column, in order."""
    numbered = pa.table({"value": table[column], "position": np.arange(len(table))})
    firsts = numbered.group_by("value").aggregate([("position", "min")])["position_min"]
    return table.take(np.sort(firsts.to_numpy()))


def run_starts(values: pa.ChunkedArray) -> np.ndarray:
    """Where each run of equal values begins."""
    if not len(values):
        return np.empty(0, np.int64)
    changes = pc.not_equal(values[1:], values[:-1]).to_numpy(zero_copy_only=False)
    return np.concatenate([[0], np.flatnonzero(changes) + 1])


def split_by(table: pa.Table, column: str) -> Iterator[tuple[Any, pa.Table]]:
    table = table.sort_by(column)
    for start, end in pairwise([*run_starts(table[column]), len(table)]):
        yield table[column][start].as_py(), table.slice(start, end - start)


def key_prefixes(keys: pa.ChunkedArray | pa.Array, bits: int) -> np.ndarray:
    """The leading bits of hex keys, up to 60 of them, as integers."""
    digits = pc.binary_join_element_wise("0x", pc.utf8_slice_codeunits(keys, 0, 15), "")
    return digits.cast(pa.int64()).to_numpy(zero_copy_only=False) >> (60 - bits)


def with_constant(table: pa.Table, name: str, value: int) -> pa.Table:
    return table.append_column(name, pa.array(np.full(len(table), value, np.int64)))


def with_buckets(table: pa.Table, bits: int) -> pa.Table:
    """Add `bucket`, a range of request keys. Shuffling by it keeps a task's look-ups in few files."""
    return table.append_column("bucket", pa.array(key_prefixes(table["key"], bits)))
