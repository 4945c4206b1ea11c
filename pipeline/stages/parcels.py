"""What travels through the infer step: parcels of work items, each parcel one row of a Ray Data block."""

from __future__ import annotations

import pickle
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from pipeline.io.buffers import runs

if TYPE_CHECKING:
    from collections.abc import Sequence

    from pipeline.errors import RowError
    from pipeline.planning.resolved import ResolvedJob
    from pipeline.records import MediaInfo, Prepared, Request, Shard


@dataclass(frozen=True)
class Order:
    """Work for one reader: a shard, or several small ones."""

    number: int
    resolved: ResolvedJob | None = None
    run: str = ""
    parcel_requests: int = 1
    shards: Sequence[tuple[Shard, str]] = ()  # each with the table of its items


@dataclass
class Item:
    """One set of media, and every prompt asked of it."""

    infos: list[MediaInfo]
    requests: list[Request]
    # Each stage empties the list that it reads, and fills a later one with an entry for each of `infos`.
    files: list[bytes | np.ndarray] = field(default_factory=list)  # a page or a frame is already drawn
    prepared: list[Prepared] = field(default_factory=list)  # for the encoder pool, if there is one
    media: list[np.ndarray] = field(default_factory=list)  # for the engine, as MediaInput.data
    error: RowError | None = None


@dataclass
class Parcel:
    items: list[Item] = field(default_factory=list)
    run: str = ""
    order: int = 0
    last_of: int = 0  # on an order's last parcel, how many it has
    counts: Counter[str] = field(default_factory=Counter)  # what each stage did for it
    busy: dict[str, float] = field(default_factory=dict)  # seconds of one worker's time, by stage
    idle: dict[str, float] = field(default_factory=dict)  # seconds without a request in this run so far, by engine
    warnings: list[str] = field(default_factory=list)  # that the user should see
    failed_shards: dict[str, str] = field(default_factory=dict)  # name to reason


def pack(value: object) -> pa.Table:
    """One row. Arrays stay outside the pickle, so that the receiver reads them from shared memory."""
    arrays: list[pickle.PickleBuffer] = []
    head = pickle.dumps(value, protocol=5, buffer_callback=arrays.append)
    parts = [np.frombuffer(array.raw(), np.uint8) for array in arrays]
    offsets = np.cumsum([0, *map(len, parts)], dtype=np.int64)
    buffers = pa.Array.from_buffers(pa.large_binary(), len(parts), [None, pa.py_buffer(offsets), _joined(parts)])
    return pa.table(
        {
            "head": pa.array([head], pa.large_binary()),
            "arrays": pa.LargeListArray.from_arrays([0, len(buffers)], buffers),
        }
    )


def unpack(table: pa.Table) -> list[Any]:
    return [
        pickle.loads(head, buffers=_views(arrays.values))
        for heads, lists in (batch.columns for batch in table.to_batches())
        for head, arrays in zip(_views(heads), lists, strict=True)
    ]


def _joined(parts: list[np.ndarray]) -> pa.Buffer:
    merged = runs(parts)
    if len(merged) == 1:
        return pa.foreign_buffer(merged[0].ctypes.data, len(merged[0]), base=parts)
    return pa.py_buffer(np.concatenate([np.empty(0, np.uint8), *merged]))  # unlike Arrow's builder, it frees the GIL


def _views(values: pa.LargeBinaryArray) -> list[pa.Buffer]:
    """Arrow's own accessors copy each value."""
    if not len(values):
        return []
    _, offsets, data = values.buffers()
    bounds = memoryview(offsets).cast("q")[values.offset : values.offset + len(values) + 1]
    return [data[start:end] for start, end in pairwise(bounds)]
