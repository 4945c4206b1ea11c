"""Step 3, in the encoder pool: prepared media to embeddings."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from concurrent.futures import Future, wait
from itertools import chain
from typing import TYPE_CHECKING

from pipeline.engines.startup import usable_cores
from pipeline.errors import RowError
from pipeline.tasks.features import pool

if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Literal

    import numpy as np

    from pipeline.planning.resolved import ResolvedJob
    from pipeline.records import Prepared
    from pipeline.stages.parcels import Parcel

# An embedding is a view of its batch, in pinned memory. A small cache keeps it so while it ages with its batch.
_VIEWS_MIB = 256


def let_idle_threads_sleep() -> None:
    """The other stages share these cores. It is read when torch loads."""
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")


class Encoder:
    """Called from several threads at once, so that the encoder's batches fill across parcels."""

    def __init__(
        self,
        resolved: ResolvedJob,
        device: Literal["cpu", "gpu"],
        gpu_memory: float | None = None,
        replicas: int = 1,
        pools: bool = False,
    ) -> None:
        let_idle_threads_sleep()
        from pipeline.models.towers.runner import TowerRunner

        config = resolved.job.encoder
        dtype = resolved.family.resolve_dtype(device)
        cores = max(1, usable_cores() // replicas)
        self._runner = TowerRunner(resolved.family, device, dtype, config.batch_tokens, gpu_memory, cores)
        self._lock = threading.Lock()
        self._running: dict[str, Future[np.ndarray]] = {}
        self._cache: OrderedDict[str, Future[np.ndarray]] = OrderedDict()
        self._room = config.cache_mib << 20
        self._keeps_views = config.cache_mib <= _VIEWS_MIB
        self._reported = 0, 0.0
        self._pools = pools  # only each embedding's mean travels on

    def __call__(self, parcel: Parcel) -> Parcel:
        with self._lock:
            futures = [
                [self._submit(info.key, media) for info, media in zip(item.infos, item.prepared, strict=False)]
                for item in parcel.items
            ]
        wait(chain.from_iterable(futures))  # once, where each result would wake this thread
        for item, embeddings in zip(parcel.items, futures, strict=True):
            item.prepared = []
            try:
                item.media = [embedding.result() for embedding in embeddings]
                if self._pools:
                    item.media = list(map(pool, item.media))
            except RowError as error:
                item.error = error
        with self._lock:
            self._cache_finished(info.key for item in parcel.items for info in item.infos)
            encoded, busy = self._runner.encoded, self._runner.busy_seconds
            parcel.counts["media_encoded"] = encoded - self._reported[0]
            parcel.busy["encoder"] = busy - self._reported[1]
            self._reported = encoded, busy
        return parcel

    def _submit(self, key: str, media: Prepared) -> Future[np.ndarray]:
        if key in self._cache:
            self._cache[key] = _detached(self._cache.pop(key))
            return self._cache[key]
        if key not in self._running:
            self._running[key] = self._runner.submit(media)
        return self._running[key]

    def _cache_finished(self, keys: Iterable[str]) -> None:
        for key in keys:
            if key not in self._running or not self._running[key].done():
                continue
            future = self._running.pop(key)
            if future.exception() is None:
                self._cache[key] = future if self._keeps_views else _detached(future)
                self._room -= future.result().nbytes
        while self._room < 0:
            self._room += self._cache.popitem(last=False)[1].result().nbytes

    def close(self) -> None:
        self._runner.close()


def _detached(done: Future[np.ndarray]) -> Future[np.ndarray]:
    if done.result().flags.owndata:
        return done
    copy: Future[np.ndarray] = Future()
    copy.set_result(done.result().copy())
    return copy
