"""Counts of distinct media and requests over the whole input, without shuffling its history.

Keys are uniform, so the smallest few million stand for all of them: the count is exact up to that many,
and an estimate with a standard error of 0.07% beyond.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.io import storage, tables
from pipeline.state.folder import SUFFIX, StateFolder
from pipeline.state.manifest import Indexed

KEPT = 1 << 21
_FILE = "census" + SUFFIX
_BITS = 60
_COUNTS = ("media_unique", "requests_unique")


def stored_counts(state: StateFolder, shards: Sequence[Indexed]) -> dict[str, int] | None:
    """The last counts, if they were made from exactly these shards."""
    note = tables.read_note(state.path(_FILE))
    return note["counts"] if note and set(note["shards"]) == {indexed.asked_digest for indexed in shards} else None


def count_distinct(state: StateFolder, shards: Sequence[Indexed], kept: int = KEPT) -> dict[str, int]:
    """Reads only the shards that were not counted last time, unless one that was is gone."""
    uri = state.path(_FILE)
    digests = {indexed.asked_digest for indexed in shards}
    note = tables.read_note(uri)
    counted = set(note["shards"]) if note and digests.issuperset(note["shards"]) else set()
    smallest = [np.empty(0, np.int64) for _ in _COUNTS]
    if counted:
        stored = tables.read_table(uri)
        smallest = [stored[name][0].values.to_numpy() for name in _COUNTS]
    fresh = [indexed for indexed in shards if indexed.asked_digest not in counted]
    for start in range(0, len(fresh), 32):
        found = tables.in_threads(lambda indexed: _prefixes(state, indexed), fresh[start : start + 32])
        smallest = [np.unique(np.concatenate(parts))[:kept] for parts in zip(smallest, *found, strict=True)]
    counts = {
        name: len(values) if len(values) < kept else round((kept - 1) * 2**_BITS / int(values[-1]))
        for name, values in zip(_COUNTS, smallest, strict=True)
    }
    table = pa.table({name: [values] for name, values in zip(_COUNTS, smallest, strict=True)})
    storage.write_bytes(uri, tables.to_parquet(table, {"shards": sorted(digests), "counts": counts}))
    return counts


def _prefixes(state: StateFolder, indexed: Indexed) -> tuple[np.ndarray, np.ndarray]:
    media = pc.list_flatten(tables.read_table(state.index_file(indexed.scan_id), ["media"])["media"])
    requests = tables.read_table(state.index_file(indexed.asked_id), ["key"])["key"].drop_null()
    return tables.key_prefixes(pc.struct_field(media, "key"), _BITS), tables.key_prefixes(requests, _BITS)
