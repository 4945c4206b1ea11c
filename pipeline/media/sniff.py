"""The kinds of media, and how to tell them by a file's name or first bytes."""

from re import Pattern
from typing import Any, Protocol

import numpy as np

from pipeline.config.media import MediaConfig
from pipeline.media import audio, image
from pipeline.records import MediaInfo, MediaKind


class Kind(Protocol):
    """A module that imports its decoders only when it uses them. A new one also needs a row in KINDS."""

    SUFFIXES: str
    SIGNATURE: Pattern[bytes]  # matches the start of a file
    IS_PICTURE: bool  # whether `decode` gives [height, width, 3] uint8, which can be shown and resized
    RATE: int  # how much of a MediaInfo's width plays in a second, or 0 for what does not play

    def decode(self, data: bytes, config: MediaConfig) -> np.ndarray: ...

    def identify(self, data: bytes, config: MediaConfig, by: str, digest: str, perceptual: bool) -> MediaInfo: ...

    def describe(self, info: MediaInfo) -> str: ...

    def for_vllm(self, decoded: np.ndarray) -> Any: ...


KINDS: dict[MediaKind, Kind] = {"image": image, "audio": audio}
_KIND_OF_SUFFIX = {suffix: name for name, kind in KINDS.items() for suffix in kind.SUFFIXES.split()}


def kind_of_name(name: str) -> MediaKind | None:
    return _KIND_OF_SUFFIX.get(name.rpartition(".")[2].lower())


def kind_of_bytes(data: bytes) -> MediaKind | None:
    for name, kind in KINDS.items():
        if kind.SIGNATURE.match(data):
            return name
    return None
