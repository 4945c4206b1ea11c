"""A video for a family that takes one: each two frames become one picture, which carries its time.

Requests and work items list a clip's frames as they were scanned. They are paired wherever the model's view counts.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from pipeline.io.keys import hash_values
from pipeline.media.parts import part_of
from pipeline.records import SLOT, MediaInfo, Prepared

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from pipeline.models.base import Family

Media = TypeVar("Media", np.ndarray, Prepared)


@dataclass(frozen=True)
class FramePair(MediaInfo):
    """Decoded or prepared, its two frames lie along the channels: [height, width, 6]."""

    seconds: float = 0.0  # midway between them, to a tenth


def clips(family: Family, infos: Sequence[MediaInfo]) -> Iterator[tuple[range, list[float]]]:
    """The places of each clip's frames, with their times. Any other media comes alone, with none."""
    start, times = 0, list[float]()
    for at, info in enumerate(infos):
        part = part_of(info) if family.pairs_frames else None
        seconds = part.seconds if part else None
        if at and not (part and part.position and seconds is not None):
            yield range(start, at), times
            start, times = at, []
        times += [] if seconds is None else [seconds]
    if infos:
        yield range(start, len(infos)), times


def paired_infos(family: Family, infos: Sequence[MediaInfo]) -> list[MediaInfo]:
    return [info for info, _ in _pairs(family, infos)] if family.pairs_frames else list(infos)


def paired_media(family: Family, infos: Sequence[MediaInfo], media: Sequence[Media]) -> list[Media]:
    """One for each of `paired_infos`."""
    return [_joined(*(media[at] for at in places)) for _, places in _pairs(family, infos)]


def paired_tokens(family: Family, infos: Sequence[MediaInfo], tokens: tuple[int, ...]) -> tuple[int, ...]:
    """From a SLOT for each frame to one for each pair. A pair's layout has markers of its own, so the template's go."""
    slots = [at for at, token in enumerate(tokens) if token == SLOT]
    for places, times in reversed(list(clips(family, infos))):
        if times:
            before, after = tokens[: slots[places[0]]], tokens[slots[places[-1]] + 1 :]
            if before[-1:] + after[:1] == family.picture_markers:
                before, after = before[:-1], after[1:]
            tokens = before + (SLOT,) * len(times[::2]) + after
    return tokens


def as_stock_video(frames: Sequence[np.ndarray], seconds: Sequence[float]) -> tuple[np.ndarray, dict[str, Any]]:
    """The frames and their metadata, as transformers and vLLM take them. Both divide a frame's index by the rate."""
    return np.stack(frames), {"fps": 1, "frames_indices": list(seconds), "total_num_frames": len(frames)}


def _pairs(family: Family, infos: Sequence[MediaInfo]) -> Iterator[tuple[MediaInfo, tuple[int, ...]]]:
    for places, times in clips(family, infos):
        if not times:
            yield infos[places[0]], (places[0],)
        for first in range(0, len(times), 2):
            second = min(first + 1, len(times) - 1)  # an odd last frame is shown twice
            seconds, one = round((times[first] + times[second]) / 2, 1), infos[places[first]]
            key = hash_values("frame pair", one.key, infos[places[second]].key, seconds)
            yield FramePair(key, "image", one.width, one.height, seconds=seconds), (places[first], places[second])


def _joined(first: Media, second: Media | None = None) -> Media:
    if second is None:
        return first
    if isinstance(first, Prepared):
        return replace(first, kind="video", data=_joined(first.data, second.data))
    return np.concatenate([first, second], axis=2)
