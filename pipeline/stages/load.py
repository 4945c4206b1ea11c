"""Step 3, on CPUs: read the media that a shard owns, then decode and resize it."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from pipeline.errors import RowError, ShardError
from pipeline.io import tables
from pipeline.media import decode, decode_for_size
from pipeline.media.frame_pairs import paired_infos, paired_media
from pipeline.models.base import Family
from pipeline.planning.resolved import ResolvedJob
from pipeline.records import EXAMPLE, MediaInfo, Prepared, Request, Shard
from pipeline.stages.parcels import Item, Order, Parcel
from pipeline.stages.prefixes import find_sharing
from pipeline.stages.scan import fetch_pixels
from pipeline.state.folder import StateFolder

Media = TypeVar("Media")
File = bytes | np.ndarray  # a page or a frame is drawn where its file is open

PARCEL_PATCHES = 32_768  # about 25 MB of pixels
PARCEL_BYTES = 32 << 20  # of encoded media, or of embeddings
_NEIGHBOURS = 4  # items of the parcel before, which show what even a parcel of one item shares


def _timed(parcel: Parcel, stage: str, started: float) -> Parcel:
    parcel.busy[stage] = time.perf_counter() - started
    return parcel


@dataclass(frozen=True)
class MediaReader:
    state: StateFolder
    parcel_patches: int = PARCEL_PATCHES
    parcel_bytes: int = PARCEL_BYTES  # of embeddings

    def __call__(self, order: Order) -> Iterator[Parcel]:
        if not (resolved := order.resolved):
            yield Parcel(order=order.number)
            return
        failed_shards: dict[str, str] = {}
        items = self._readable_items(resolved, order.shards, failed_shards)
        started, before = time.perf_counter(), list[Item]()
        for count, (own, last) in enumerate(self._batches(resolved.family, items, order.parcel_requests), 1):
            _mark_shared(resolved, before + own)
            parcel = Parcel(own, order.run, order.number, count * last, failed_shards=failed_shards if last else {})
            yield _timed(parcel, "fetch", started)
            started, before = time.perf_counter(), own[-_NEIGHBOURS:]

    def _batches(self, family: Family, items: Iterator[Item], most_requests: int) -> Iterator[tuple[list[Item], bool]]:
        """Each parcel's items, and whether it is the last."""
        most_tokens = min(
            self.parcel_patches // family.patches_per_row, self.parcel_bytes // (2 * family.embedding_width)
        )
        batch: list[Item] = []
        tokens = requests = size = 0
        for item in items:
            if tokens >= most_tokens or requests >= most_requests or size >= PARCEL_BYTES:
                yield batch, False
                batch, tokens, requests, size = [], 0, 0, 0
            batch.append(item)
            tokens += sum(family.layout(info).rows for info in item.infos)
            requests += len(item.requests)
            size += sum(file.nbytes if isinstance(file, np.ndarray) else len(file) for file in item.files)
        yield batch, True

    def _readable_items(
        self, resolved: ResolvedJob, shards: Sequence[tuple[Shard, str]], failed_shards: dict[str, str]
    ) -> Iterator[Item]:
        for shard, work_uri in shards:
            try:
                yield from self._items(resolved, shard, work_uri)
            except ShardError as error:
                failed_shards[shard.name] = str(error)

    def _items(self, resolved: ResolvedJob, shard: Shard, work_uri: str) -> Iterator[Item]:
        work = tables.read_table(work_uri)
        examples = {
            info.digest: data for task in resolved.tasks.values() for shown in task.examples for info, data in shown
        }
        items: dict[int, list[tuple[int, list[MediaInfo]]]] = {}
        wanted: dict[int, list[MediaInfo]] = {}
        for position, row in enumerate(work.select(["place", "media"]).to_pylist()):
            infos = [MediaInfo(**media) for media in row["media"]]
            items.setdefault(row["place"], []).append((position, infos))
            wanted[row["place"]] = [info for info in infos if info.staged != EXAMPLE]
        requests = work["requests"].combine_chunks()

        def items_at(place: int, media: Sequence[File], error: RowError | None = None) -> Iterator[Item]:
            for position, infos in items[place]:
                shown = [examples[info.digest] for info in infos if info.staged == EXAMPLE]
                asked = [Request(**request) for request in requests[position].as_py()]
                yield Item(infos, asked, [] if error else [*shown, *media], error=error)

        with_media = {place: infos for place, infos in wanted.items() if infos}
        for place in wanted.keys() - with_media.keys():
            yield from items_at(place, [])
        if not with_media:
            return
        faults = []
        staging = self.state.staging(resolved.scan_id(shard))
        size_of = partial(_size_to_draw, resolved.family)
        for place, media in fetch_pixels(shard, resolved.job, with_media, staging, size_of):
            if not isinstance(media, RowError):
                yield from items_at(place, media)
            elif media.code == "changed":
                faults.append(media)
            else:  # a page or a frame could not be drawn, which a raised limit may put right
                again = media.transient or media.code in ("too_slow", "too_large")
                yield from items_at(place, [], RowError(media.code, media.message, again))
        # The fault lies with this copy, so it is not stored as the answer: other copies may still serve.
        if faults:
            raise ShardError(f"{len(faults)} of its rows could not be read as they were indexed: {faults[0]}")


def _size_to_draw(family: Family, info: MediaInfo) -> tuple[int, int]:
    size = family.input_size(info)
    return size if _is_laid_out_alike(family, info, *size) else (info.width, info.height)


def _is_laid_out_alike(family: Family, info: MediaInfo, width: int, height: int) -> bool:
    """A stock processor sees only the pixels, and must make as many tokens of them as were planned."""
    return family.layout(replace(info, width=width, height=height)) == family.layout(info)


def _mark_shared(resolved: ResolvedJob, items: Sequence[Item]) -> None:
    asked = [(request, item.infos) for item in items for request in item.requests if request.prompt_tokens]
    for (request, _), lengths in zip(asked, find_sharing(resolved, asked).lengths, strict=True):
        request.shared = lengths


@dataclass(frozen=True)
class Preparer:
    resolved: ResolvedJob
    for_tower: bool  # otherwise the engine does its own resizing

    def __call__(self, parcel: Parcel) -> Parcel:
        started, modules = time.perf_counter(), len(sys.modules)
        decoded: dict[str, np.ndarray] = {}
        prepared: dict[str, Prepared] = {}
        for item in (item for item in parcel.items if not item.error):
            try:
                if self.for_tower:
                    item.prepared = _once_each(item, self._prepare, prepared)
                else:
                    item.media = _once_each(item, self._decode, decoded)
                    item.infos = list(map(_as_decoded, item.infos, item.media))
                if self.resolved.family.pairs_frames:
                    self._pair_frames(item)
            except RowError as error:
                item.error = error
            item.files = []
            if len(sys.modules) > modules:  # a new worker has imported torch, which counts as loading
                started, modules = time.perf_counter(), len(sys.modules)
        return _timed(parcel, "prepare", started)

    def _pair_frames(self, item: Item) -> None:
        if self.for_tower:
            item.prepared = paired_media(self.resolved.family, item.infos, item.prepared)
        else:
            item.media = paired_media(self.resolved.family, item.infos, item.media)
        item.infos = paired_infos(self.resolved.family, item.infos)

    def _decode(self, data: File, info: MediaInfo) -> np.ndarray:
        config = self.resolved.job.media
        if not isinstance(data, bytes):
            return data
        if config.reduce_jpegs and info.kind == "image":
            family = self.resolved.family
            media = decode_for_size(data, info, config, family.input_size(info))
            if self.for_tower or _is_laid_out_alike(family, info, *media.shape[1::-1]):
                return media
        return decode(data, info.kind, config)

    def _prepare(self, data: File, info: MediaInfo) -> Prepared:
        return self.resolved.family.prepare(self._decode(data, info), info)


def _as_decoded(info: MediaInfo, media: np.ndarray) -> MediaInfo:
    return replace(info, width=media.shape[1], height=media.shape[0]) if info.kind == "image" else info


def _once_each(item: Item, convert: Callable[[File, MediaInfo], Media], done: dict[str, Media]) -> list[Media]:
    """Items may share a picture, such as an example's."""
    for data, info in zip(item.files, item.infos, strict=True):
        if info.key not in done:
            done[info.key] = convert(data, info)
    return [done[info.key] for info in item.infos]
