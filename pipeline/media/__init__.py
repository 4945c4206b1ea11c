"""Decode, normalise and hash media of any kind. Every fault is a RowError."""

import numpy as np

from pipeline.config.media import MediaConfig
from pipeline.errors import RowError
from pipeline.io.keys import hash_bytes
from pipeline.media import image
from pipeline.media.isolation import may_crash
from pipeline.media.sniff import KINDS, kind_of_bytes
from pipeline.records import MediaInfo, MediaKind


@may_crash
def decode(data: bytes, kind: MediaKind, config: MediaConfig) -> np.ndarray:
    """The array may be read-only."""
    check_size(len(data), config)
    return KINDS[kind].decode(data, config)


@may_crash
def decode_for_size(data: bytes, info: MediaInfo, config: MediaConfig, size: tuple[int, int]) -> np.ndarray:
    """Media that will be scaled to this size. It comes smaller than it is only where its key says that it may."""
    if info.kind == "image" and image.is_reducible(data, info, config):
        return image.decode_reduced(data, config, size)
    return KINDS[info.kind].decode(data, config)


@may_crash
def identify(
    data: bytes, config: MediaConfig, by: str = "pixels", digest: str | None = None, perceptual: bool = False
) -> MediaInfo:
    """The key and size after normalising. Unknown bytes are tried as an image, whose decoders know more formats."""
    check_size(len(data), config)
    return KINDS[kind_of_bytes(data) or "image"].identify(data, config, by, digest or hash_bytes(data), perceptual)


def check_size(size: int, config: MediaConfig) -> None:
    if size == 0:
        raise RowError("undecodable", "it is empty (0 bytes)")
    if size > config.max_bytes:
        raise RowError("too_large", f"it is larger than media.max_bytes ({config.max_bytes:,})")
