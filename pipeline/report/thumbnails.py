"""Small pictures for the page, read from the job's input again."""

import base64
import io
import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from pipeline.errors import MmpipeError, RowError
from pipeline.io import storage
from pipeline.media.sniff import KINDS
from pipeline.records import MediaInfo
from pipeline.report.rows import reading_job
from pipeline.report.status import IndexedShard, Snapshot
from pipeline.stages.scan import fetch_pixels

MediaIndex = tuple[IndexedShard, pa.Table]  # a shard, and what its index says of each row's media

SECONDS = 10.0  # for all of them
_SIDE = 192
_THREADS = 4


@dataclass(frozen=True)
class RowMedia:
    """One row's images and clips, and where the input holds them."""

    origin: IndexedShard
    place: int
    infos: list[MediaInfo]

    @classmethod
    def of(cls, origin: IndexedShard, scanned: dict[str, Any]) -> "RowMedia":
        return cls(origin, scanned["place"], [MediaInfo(**info) for info in scanned["media"]])


@dataclass(frozen=True)
class Thumbnails:
    pictures: dict[str, str]  # data URLs, by media key or by row id
    problem: str | None  # why some are missing


def media_indexes(snapshot: Snapshot) -> Iterator[MediaIndex]:
    for shard in snapshot.shards:
        if index := snapshot.read_index(shard.indexed.scan_id, ["row_id", "place", "media", "error"]):
            yield shard, index


def first_pictures(snapshot: Snapshot, indexes: Iterable[MediaIndex], row_ids: Sequence[str]) -> Thumbnails:
    """The first picture of each of these rows."""
    rows = {
        row["row_id"]: RowMedia.of(shard, row)
        for shard, index in indexes
        for row in index.filter(pc.is_in(index["row_id"], pa.array(row_ids, pa.string()))).to_pylist()
    }
    keys = {row_id: row.infos[0].key for row_id, row in rows.items() if row.infos}
    made = make_thumbnails(snapshot, list(rows.values()), set(keys.values()))
    return Thumbnails({name: made.pictures[key] for name, key in keys.items() if key in made.pictures}, made.problem)


def make_thumbnails(snapshot: Snapshot, rows: Sequence[RowMedia], keys: Collection[str]) -> Thumbnails:
    """The images with these keys. An input that is gone, changed or slow costs pictures and never the page."""
    wanted = {info.key for row in rows for info in row.infos if KINDS[info.kind].IS_PICTURE and info.key in keys}
    by_shard: defaultdict[str, list[RowMedia]] = defaultdict(list)
    for row in rows:
        if any(info.key in wanted for info in row.infos):
            by_shard[row.origin.shard.name].append(row)
    pictures: dict[str, str] = {}
    problems: list[str] = []
    deadline = time.monotonic() + SECONDS

    def read(own: list[RowMedia]) -> None:
        origin, infos = own[0].origin, {row.place: row.infos for row in own}
        try:
            job = reading_job(snapshot)
            staging = snapshot.state.staging(origin.indexed.scan_id)
            for place, contents in fetch_pixels(origin.shard, job, infos, staging, _small_size):
                if isinstance(contents, RowError):
                    problems.append(_explain(origin, contents))
                    continue
                for info, data in zip(infos[place], contents, strict=True):
                    if time.monotonic() > deadline:
                        return
                    if info.key in wanted and info.key not in pictures:
                        pixels = KINDS[info.kind].decode(data, job.media) if isinstance(data, bytes) else data
                        pictures[info.key] = _shrink(pixels)
        except (MmpipeError, RowError, OSError) as error:
            problems.append(str(error))

    pool = ThreadPoolExecutor(_THREADS)
    done, _ = wait([pool.submit(read, own) for own in by_shard.values()], SECONDS)
    pool.shutdown(wait=False, cancel_futures=True)
    for future in done:
        future.result()
    made = dict(pictures)
    if len(made) == len(wanted):
        return Thumbnails(made, None)
    reason = problems[0].rstrip(".") if problems else f"reading it took more than {SECONDS:g} s"
    missing = f"{len(wanted) - len(made):,} of {len(wanted):,} pictures could not be read from the input again"
    return Thumbnails(made, f"{missing} ({storage.redact(reason)}).")


def _explain(origin: IndexedShard, error: RowError) -> str:
    """A reader reports a shard that is gone as one that changed."""
    shard = origin.shard
    if storage.is_local(shard.uri) and not os.path.exists(shard.uri):
        return f"{shard.uri} does not exist"
    return error.message


def _small_size(info: MediaInfo) -> tuple[int, int]:
    scale = min(1, _SIDE / max(info.width, info.height))
    return max(1, round(info.width * scale)), max(1, round(info.height * scale))


def _shrink(pixels: np.ndarray) -> str:
    image = Image.fromarray(pixels)
    image.thumbnail((_SIDE, _SIDE))
    file = io.BytesIO()
    image.save(file, "WEBP", quality=70, method=2)
    return "data:image/webp;base64," + base64.b64encode(file.getvalue()).decode()
