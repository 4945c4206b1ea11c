"""Counts of distinct media and requests over the whole input, without reading its history.

Keys are uniform, so the smallest few million stand for all of them: the count is exact up to that many,
and an estimate with a standard error of 0.07% beyond. Shards are numbered as they arrive, and each key that is kept
notes the first and the last shard to have it. That nearly always tells whether it has left with a shard.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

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
_COLUMNS = ("prefixes", "first", "last")
_READS = 32
_BATCH_KEYS = 2_000_000  # that are read before they are merged

Counted = tuple[str, str]  # a shard's table of rows, and its table of requests


@dataclass
class _Sample:
    """All the keys below `limit`, rising."""

    prefixes: np.ndarray
    first: np.ndarray
    last: np.ndarray
    limit: int = 1 << _BITS

    def add(self, found: Sequence[np.ndarray], numbers: Sequence[int], kept: int) -> None:
        """The keys of each of these shards, which are newer than all others."""
        prefixes, owners = np.concatenate(found), np.repeat(np.array(numbers, np.int32), list(map(len, found)))
        order = np.flatnonzero(prefixes < self.limit)
        order = order[np.argsort(prefixes[order], kind="stable")]
        prefixes, owners = prefixes[order], owners[order]
        starts = np.flatnonzero(np.diff(prefixes, prepend=-1))
        prefixes, first, last = prefixes[starts], owners[starts], owners[np.flatnonzero(np.diff(prefixes, append=-1))]
        places = np.searchsorted(self.prefixes, prefixes)
        known = np.searchsorted(self.prefixes, prefixes, "right") > places
        self.last = np.insert(self.last, places[~known], last[~known])
        self.first = np.insert(self.first, places[~known], first[~known])
        self.prefixes = np.insert(self.prefixes, places[~known], prefixes[~known])
        self.last[np.searchsorted(self.prefixes, prefixes[known])] = last[known]
        if len(self.prefixes) > kept:
            self.limit = int(self.prefixes[kept])
            self._keep(slice(kept))

    def keep_only(self, present: np.ndarray, kept: int) -> bool:
        """Forget the keys of the shards that have left, by number. False if that needs a fresh count."""
        stays = present[self.first] | present[self.last]
        before = np.cumsum(present)
        unsure = before[self.first[~stays]] != before[self.last[~stays]]
        self._keep(stays)
        return not unsure.any() and (self.limit == 1 << _BITS or len(self.prefixes) >= kept // 2)

    def _keep(self, which: slice | np.ndarray) -> None:
        self.prefixes, self.first, self.last = self.prefixes[which], self.first[which], self.last[which]


def to_count(shards: Sequence[Indexed]) -> dict[str, Counted]:
    return {indexed.asked_digest: (indexed.scan_id, indexed.asked_id) for indexed in shards}


def stored_counts(state: StateFolder, shards: dict[str, Counted]) -> dict[str, int] | None:
    """The last counts, if they were made from exactly these shards."""
    note = tables.read_note(state.path(_FILE))
    return note["counts"] if note and set(note["shards"]) == shards.keys() else None


def count_distinct(state: StateFolder, shards: dict[str, Counted], kept: int = KEPT) -> dict[str, int]:
    """Reads only the shards that were not counted last time."""
    uri = state.path(_FILE)
    samples, numbers, arrived = _read(uri)
    fresh = [digest for digest in shards if digest not in numbers]
    numbers |= {digest: number for number, digest in enumerate(fresh, arrived)}
    for found in _batches(state, [shards[digest] for digest in fresh]):
        for sample, keys in zip(samples, zip(*found, strict=True), strict=True):
            sample.add(keys, range(arrived, arrived + len(found)), kept)
        arrived += len(found)
    if len(numbers) > len(shards):
        numbers = {digest: numbers[digest] for digest in shards}
        present = np.zeros(arrived, bool)
        present[list(numbers.values())] = True
        if not all(sample.keep_only(present, kept) for sample in samples):
            storage.remove([uri])
            return count_distinct(state, shards, kept)
    counts = {name: round(len(own.prefixes) * 2**_BITS / own.limit) for name, own in zip(_COUNTS, samples, strict=True)}
    _write(uri, samples, {"shards": numbers, "arrived": arrived, "counts": counts})
    return counts


def _batches(state: StateFolder, shards: Sequence[Counted]) -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
    found, keys = [], 0
    for start in range(0, len(shards), _READS):
        more = tables.in_threads(lambda shard: _prefixes(state, *shard), shards[start : start + _READS])
        found += more
        keys += sum(len(media) + len(requests) for media, requests in more)
        if keys > _BATCH_KEYS or start + _READS >= len(shards):
            yield found
            found, keys = [], 0


def _prefixes(state: StateFolder, scan_id: str, asked_id: str) -> tuple[np.ndarray, np.ndarray]:
    media = pc.list_flatten(tables.read_table(state.index_file(scan_id), ["media"])["media"])
    requests = tables.read_table(state.index_file(asked_id), ["key"])["key"].drop_null()
    return tables.key_prefixes(pc.struct_field(media, "key"), _BITS), tables.key_prefixes(requests, _BITS)


def _read(uri: str) -> tuple[list[_Sample], dict[str, int], int]:
    """The samples, each shard's number, and how many shards have ever had one."""
    with suppress(FileNotFoundError):
        table = tables.read_table(uri)
        if "arrived" in (note := tables.note_of(table.schema)):  # before version 3, no key named its shards
            samples = [
                _Sample(**{name: table[name][start:end].to_numpy() for name in _COLUMNS}, limit=limit)
                for start, end, limit in note["samples"]
            ]
            return samples, note["shards"], note["arrived"]
    return [_Sample(np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0, np.int32)) for _ in _COUNTS], {}, 0


def _write(uri: str, samples: Sequence[_Sample], note: dict[str, Any]) -> None:
    ends = np.cumsum([len(sample.prefixes) for sample in samples]).tolist()
    spans = [(end - len(sample.prefixes), end, sample.limit) for sample, end in zip(samples, ends, strict=True)]
    table = pa.table({name: pa.chunked_array([getattr(sample, name) for sample in samples]) for name in _COLUMNS})
    storage.write_bytes(uri, tables.to_parquet(table, note | {"samples": spans}))
