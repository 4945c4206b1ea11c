"""What repeats in the input: how many media and requests are distinct, and the pictures with the most copies."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.io import tables
from pipeline.report.status import IndexedShard, Snapshot
from pipeline.report.thumbnails import RowMedia
from pipeline.state.distinct import KEPT

CLUSTERS = 12
_CANDIDATES = 8 * CLUSTERS
_NAMED_ROWS = 4
_BITS = 60
_MEDIA_KEYS = "media.list.element.key"


@dataclass
class Cluster:
    media: RowMedia  # of the first row that holds a copy
    key: str
    copies: int = 0
    row_ids: list[str] = field(default_factory=list)  # the first few


@dataclass(frozen=True)
class Duplicates:
    media: int
    media_unique: int
    requests: int
    requests_unique: int
    exact: bool
    clusters: list[Cluster]


class KeyCounter:
    """Counts keys in bounded memory, and exactly while fewer than `kept` are distinct.

    Beyond that, the smallest keys give an estimate of how many are distinct, and a Misra-Gries summary
    holds every key that makes up more than one part in `kept` of the whole.
    """

    def __init__(self, kept: int = KEPT) -> None:
        self.total = 0
        self._kept = kept
        self._pending: list[np.ndarray] = []
        self._merged = 0
        self._smallest = self._keys = self._counts = np.empty(0, np.int64)

    def add(self, prefixes: np.ndarray) -> None:
        self._pending.append(prefixes)
        self.total += len(prefixes)
        if self.total - self._merged >= self._kept // 2:
            self._merge()

    def distinct(self) -> int:
        self._merge()
        if len(self._smallest) < self._kept:
            return len(self._smallest)
        return min(self.total, round((self._kept - 1) * 2**_BITS / int(self._smallest[-1])))

    def commonest(self, count: int) -> np.ndarray:
        """Up to `count` keys that may repeat."""
        exact = self.distinct() < self._kept
        top = np.argsort(-self._counts, kind="stable")[:count]
        return self._keys[top[self._counts[top] > 1] if exact else top]

    def _merge(self) -> None:
        if not self._pending:
            return
        fresh = np.concatenate(self._pending)
        self._pending, self._merged = [], self.total
        keys, positions = np.unique(np.concatenate([self._keys, fresh]), return_inverse=True)
        counts = np.bincount(positions[len(self._keys) :], minlength=len(keys))
        counts[positions[: len(self._keys)]] += self._counts
        self._smallest = np.union1d(self._smallest, fresh)[: self._kept]
        if len(keys) > self._kept:
            counts -= np.partition(counts, -self._kept - 1)[-self._kept - 1]
        self._keys, self._counts = keys[counts > 0], counts[counts > 0]


def find_duplicates(snapshot: Snapshot) -> Duplicates:
    """Over every indexed row, answered or not."""

    def read(shard: IndexedShard) -> tuple[np.ndarray, np.ndarray] | None:
        rows = snapshot.read_index(shard.indexed.scan_id, [_MEDIA_KEYS])
        asked = snapshot.read_index(shard.indexed.asked_id, ["key"])
        if rows is None or asked is None:
            return None
        return _media_prefixes(rows), tables.key_prefixes(asked["key"].drop_null(), _BITS)

    media, requests = KeyCounter(), KeyCounter()
    for media_keys, request_keys in snapshot.each(read, snapshot.shards):
        media.add(media_keys)
        requests.add(request_keys)
    exact = max(media.distinct(), requests.distinct()) < KEPT
    clusters = _gather_clusters(snapshot, media.commonest(_CANDIDATES))
    return Duplicates(media.total, media.distinct(), requests.total, requests.distinct(), exact, clusters)


def _gather_clusters(snapshot: Snapshot, candidates: np.ndarray) -> list[Cluster]:
    """Count the candidates exactly, and find rows that hold them."""

    def read(shard: IndexedShard) -> tuple[IndexedShard, pa.Table] | None:
        rows = snapshot.read_index(shard.indexed.scan_id, ["row_id", "place", "media"])
        return None if rows is None else (shard, rows)

    clusters: dict[int, Cluster] = {}
    for shard, rows in snapshot.each(read, snapshot.shards if len(candidates) else []):
        prefixes = _media_prefixes(rows)
        hits = np.flatnonzero(np.isin(prefixes, candidates))
        media = rows["media"].combine_chunks()
        holders = pc.list_parent_indices(media).to_numpy()
        for prefix in np.unique(prefixes[hits]).tolist():
            copies = hits[prefixes[hits] == prefix]
            if prefix not in clusters:
                first = rows.slice(holders[copies[0]], 1).to_pylist()[0]
                clusters[prefix] = Cluster(RowMedia.of(shard, first), media.flatten()[copies[0]]["key"].as_py())
            cluster = clusters[prefix]
            cluster.copies += len(copies)
            if room := _NAMED_ROWS - len(cluster.row_ids):
                cluster.row_ids += rows["row_id"].take(np.unique(holders[copies])[:room]).to_pylist()
    repeated = (cluster for cluster in clusters.values() if cluster.copies > 1)
    return sorted(repeated, key=lambda cluster: (-cluster.copies, cluster.row_ids))[:CLUSTERS]


def _media_prefixes(rows: pa.Table) -> np.ndarray:
    return tables.key_prefixes(pc.struct_field(rows["media"].combine_chunks().flatten(), "key"), _BITS)
