"""Decode, normalise and hash images and clips. Every fault is a RowError."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.config.media import MediaConfig
from pipeline.errors import RowError
from pipeline.io.keys import hash_bytes, hash_values
from pipeline.media.isolation import may_crash
from pipeline.media.sniff import kind_of_bytes
from pipeline.records import MediaInfo, MediaKind

if TYPE_CHECKING:
    import numpy as np


@may_crash
def decode(data: bytes, kind: MediaKind, config: MediaConfig) -> np.ndarray:
    """[height, width, 3] uint8 in sRGB and upright, or [samples] float32 mono at 16 kHz. It may be read-only."""
    import numpy as np

    from pipeline.media import audio, images

    check_size(len(data), config)
    return audio.decode(data, config) if kind == "audio" else np.asarray(images.decode(data, config))


@may_crash
def identify(
    data: bytes, config: MediaConfig, by: str = "pixels", digest: str | None = None, look: bool = False
) -> MediaInfo:
    """The key and size after normalising. By "bytes", only an image's header is read, unless its look is wanted."""
    from pipeline.media import audio, images
    from pipeline.media.perceptual import perceptual_hash

    check_size(len(data), config)
    kind = kind_of_bytes(data) or "image"
    digest = digest or hash_bytes(data)
    if kind == "audio":
        # A header's length can be an estimate, and the prompt's layout needs the true one.
        samples = audio.decode(data, config)
        key = hash_bytes(b"audio\n", samples.data) if by == "pixels" else hash_values(kind, digest)
        return MediaInfo(key, kind, len(samples), 1, digest)
    picture = images.decode(data, config) if by == "pixels" or look else None
    if picture is not None and by == "pixels":
        key = images.hash_pixels(picture)
    else:
        key = hash_values(kind, digest, config.background_rgb)
    width, height = images.measure(data, config) if picture is None else images.size_of(picture)
    appearance = perceptual_hash(images.as_image(picture)) if picture is not None and look else None
    return MediaInfo(key, kind, width, height, digest, look=appearance)


def check_size(size: int, config: MediaConfig) -> None:
    if size == 0:
        raise RowError("undecodable", "it is empty (0 bytes)")
    if size > config.max_bytes:
        raise RowError("too_large", f"it is larger than media.max_bytes ({config.max_bytes:,})")
