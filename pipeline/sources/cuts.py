"""Which pages or frames of a file each of its rows takes, and the columns that say so."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from pipeline.config.input import InputConfig
from pipeline.config.media import MediaConfig, VideoConfig
from pipeline.config.pages import Pages
from pipeline.errors import RowError
from pipeline.media.containers import DOCUMENT, VIDEO
from pipeline.media.parts import PartedFile
from pipeline.media.parts.base import Found

NUMBER_BITS = 20  # in a job that makes many rows of a file, a place ends in the row's page or segment
_USUAL_FRAMES = 8
_SLIVER = 0.05  # of a segment: a shorter remainder joins the last one


@dataclass(frozen=True)
class Cutter:
    pages: Pages | None
    media: MediaConfig

    @classmethod
    def of(cls, config: InputConfig, media: MediaConfig) -> "Cutter":
        return cls(Pages.parse(config.pages) if config.pages else None, media)

    @property
    def splits(self) -> frozenset[str]:
        """The kinds of file that give many rows."""
        video = self.media.video
        kinds = {DOCUMENT: self.pages and self.pages.each, VIDEO: video and video.segment_seconds}
        return frozenset(kind for kind, splits in kinds.items() if splits)

    @property
    def number_bits(self) -> int:
        return NUMBER_BITS if self.splits else 0

    @property
    def columns(self) -> pa.Schema:
        fields: dict[str, pa.DataType] = {}
        if self.pages:
            fields |= {"page": pa.int64(), "pages": pa.int64(), "page_text": pa.large_string()}
        if VIDEO in self.splits:
            fields |= {"segment": pa.int64(), "segments": pa.int64()}
        if self.media.video:
            fields |= {"frame_times": pa.list_(pa.float64()), "video_seconds": pa.float64()}
        return pa.schema(fields)

    def numbers(self, file: PartedFile) -> Sequence[int]:
        """The pages or segments that are taken, counted from 1."""
        if file.kind == DOCUMENT:
            assert self.pages is not None
            _check_rows(file.length, "pages")
            if not (pages := self.pages.among(int(file.length))):
                raise RowError("no_media", f"it has {file.length} page(s), and input.pages names none of them")
            return pages
        start, end = self._span(file)
        count = max(1, math.ceil((end - start) / (self._video.segment_seconds or math.inf) - _SLIVER))
        _check_rows(count, "segments")
        return range(1, count + 1)

    def moments(self, file: PartedFile, number: int) -> Sequence[float]:
        """The pages or the times that this row of the file takes. A file that gives one row ignores `number`."""
        if file.kind == DOCUMENT:
            return [number] if DOCUMENT in self.splits else self.numbers(file)
        video, (start, end) = self._video, self._span(file)
        if video.segment_seconds:
            start += (number - 1) * video.segment_seconds
            end = end if number == len(self.numbers(file)) else start + video.segment_seconds
        if video.fps:
            self.check_count(count := max(1, math.ceil(round((end - start) * video.fps, 2))))
            return [start + at / video.fps for at in range(count)]
        count = video.frames or _USUAL_FRAMES
        return [start + (at + 0.5) * (end - start) / count for at in range(count)]

    def check_count(self, count: int) -> None:
        if count > (most := self.media.max_per_row):
            advice = "take fewer, or make more rows with `input.pages: each` or media.video.segment_seconds"
            raise RowError("too_large", f"it gives {count:,} pictures, over media.max_per_row ({most}): {advice}")

    def values(self, file: PartedFile, number: int, found: Sequence[Found]) -> dict[str, Any]:
        """The row's cells. `found` is empty if it failed."""
        if file.kind == DOCUMENT:
            texts = [part.text for part in found if part.text is not None]
            page = found[0].address[0] if found else number
            return {"page": page, "pages": file.length, "page_text": "\f".join(texts) if texts else None}
        times = [round(part.seconds or 0, 3) for part in found]
        cells = {"frame_times": times or None, "video_seconds": round(file.length, 3)}
        return cells | {"segment": number, "segments": len(self.numbers(file))}

    @property
    def _video(self) -> VideoConfig:
        assert self.media.video is not None
        return self.media.video

    def _span(self, file: PartedFile) -> tuple[float, float]:
        if self._video.start >= file.length:
            raise RowError("no_media", f"it ends after {file.length:g} s, before media.video.start")
        return self._video.start, min(self._video.end or math.inf, file.length)


def _check_rows(count: float, what: str) -> None:
    if count >= 1 << NUMBER_BITS:
        raise RowError("too_large", f"it has {count:,} {what}, and at most {(1 << NUMBER_BITS) - 1:,} are read")
