"""Step 3, on CPUs: read the media that a shard owns, then decode and resize it."""

import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pipeline import tables
from pipeline.errors import RowError, ShardError
from pipeline.media import decode
from pipeline.models.base import Family
from pipeline.recipe import Recipe
from pipeline.records import EXAMPLE, MediaInfo, Shard
from pipeline.stages.parcels import Item, Parcel
from pipeline.stages.scan import fetch_media
from pipeline.state.folder import StateFolder

PARCEL_PATCHES = 32_768  # about 25 MB of pixels
_PARCEL_BYTES = 32 << 20  # of encoded media, or of embeddings


def parcel_rows(family: Family, patches: int) -> int:
    """The embedding rows at which a parcel closes."""
    return min(patches // family.patches_per_row, _PARCEL_BYTES // (2 * family.hidden_size))


def _timed(parcel: Parcel, stage: str, started: float) -> Parcel:
    parcel.busy[stage] = time.perf_counter() - started
    return parcel


@dataclass(frozen=True)
class Fetcher:
    recipe: Recipe
    state: StateFolder
    parcel_requests: int
    parcel_patches: int = PARCEL_PATCHES

    def __call__(self, source: tuple[Shard, str]) -> Iterator[Parcel]:
        shard, work_uri = source
        most_rows = parcel_rows(self.recipe.family, self.parcel_patches)
        parcel = Parcel()
        rows = requests = size = 0
        started = time.perf_counter()
        try:
            for item in self._items(shard, work_uri):
                parcel.items.append(item)
                rows += sum(self.recipe.family.layout(info).rows for info in item.infos)
                requests += len(item.requests)
                size += sum(map(len, item.media))
                if rows >= most_rows or requests >= self.parcel_requests or size >= _PARCEL_BYTES:
                    yield _timed(parcel, "fetch", started)
                    parcel, started = Parcel(), time.perf_counter()
                    rows = requests = size = 0
        except ShardError as error:
            parcel.failed_shards[shard.name] = str(error)
        if parcel.items or parcel.failed_shards:
            yield _timed(parcel, "fetch", started)

    def _items(self, shard: Shard, work_uri: str) -> Iterator[Item]:
        work = tables.read_table(work_uri)
        examples = {
            info.digest: data for task in self.recipe.tasks.values() for shown in task.examples for info, data in shown
        }
        items: dict[int, list[tuple[int, list[MediaInfo]]]] = {}
        wanted: dict[int, list[MediaInfo]] = {}
        for position, row in enumerate(work.select(["place", "media"]).to_pylist()):
            infos = [MediaInfo(**media) for media in row["media"]]
            items.setdefault(row["place"], []).append((position, infos))
            wanted[row["place"]] = [info for info in infos if info.staged != EXAMPLE]
        requests = work["requests"].combine_chunks()

        def items_at(place: int, media: list[bytes]) -> Iterator[Item]:
            for position, infos in items[place]:
                shown = [examples[info.digest] for info in infos if info.staged == EXAMPLE]
                yield Item(infos, requests[position].as_py(), shown + media)

        with_media = {place: infos for place, infos in wanted.items() if infos}
        for place in wanted.keys() - with_media.keys():
            yield from items_at(place, [])
        if not with_media:
            return
        faults = []
        staging = self.state.staging(self.recipe.scan_id(shard))
        for place, media in fetch_media(shard, self.recipe.job, with_media, staging):
            if isinstance(media, RowError):
                faults.append(media)
            else:
                yield from items_at(place, media)
        # The fault lies with this copy, so it is not stored as the answer: other copies may still serve.
        if faults:
            raise ShardError(f"{len(faults)} of its rows could not be read as they were indexed: {faults[0]}")


@dataclass(frozen=True)
class Preparer:
    recipe: Recipe
    for_tower: bool  # otherwise the engine does its own resizing

    def __call__(self, parcel: Parcel) -> Parcel:
        started, modules = time.perf_counter(), len(sys.modules)
        prepared: dict[str, Any] = {}  # items may share a picture, such as an example's
        for item in parcel.items:
            try:
                for data, info in zip(item.media, item.infos, strict=True):
                    if info.key not in prepared:
                        prepared[info.key] = self._prepare(data, info)
                item.media = [prepared[info.key] for info in item.infos]
            except RowError as error:
                item.media, item.error = [], error
            if len(sys.modules) > modules:  # a new worker has imported torch, which counts as loading
                started, modules = time.perf_counter(), len(sys.modules)
        return _timed(parcel, "prepare", started)

    def _prepare(self, data: bytes, info: MediaInfo) -> Any:
        media = decode(data, info.kind, self.recipe.job.media)
        return self.recipe.family.prepare(media, info) if self.for_tower else media
