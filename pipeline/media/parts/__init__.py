"""Pages and frames: pictures that are parts of a larger file. After indexing, they are images like any other.

Their files are read in a child process, which bounds the time that one may take, survives its crash, and keeps the
last file open.
"""

from __future__ import annotations

import functools
import hashlib
import importlib
import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from pipeline.config.input import DedupeConfig
from pipeline.config.media import MediaConfig
from pipeline.errors import ConfigError, RowError
from pipeline.io import storage
from pipeline.io.keys import hash_values
from pipeline.media import image
from pipeline.media.containers import Format
from pipeline.media.isolation import Child, cpu_limit
from pipeline.media.parts.base import Address, Container, Found, Size
from pipeline.records import MediaInfo

_CHUNK_BYTES = 8 << 20
_JUDGED_SIDE = 1024  # at which a part is drawn for its scores and its perceptual hash


@dataclass(frozen=True)
class Part:
    """Where a picture lies in its file. It follows a `#` in the picture's digest, as in a URL."""

    position: int  # among the parts that its row takes from this file
    address: Address
    seconds: float | None  # None for a page

    def __str__(self) -> str:
        return f"{self.position};{','.join(map(str, self.address))};{'' if self.seconds is None else self.seconds}"

    @property
    def name(self) -> str:
        return f"page {self.address[0]}" if self.seconds is None else f"at {self.seconds:g} s"

    @classmethod
    def parse(cls, digest: str) -> Part | None:
        if not (fragment := digest.partition("#")[2]):
            return None
        position, address, seconds = fragment.split(";")
        return cls(int(position), tuple(map(int, address.split(","))), float(seconds) if seconds else None)


def part_of(info: MediaInfo) -> Part | None:
    return Part.parse(info.digest)


def file_digest(info: MediaInfo) -> str:
    return info.digest.partition("#")[0]


def runs(infos: Sequence[MediaInfo]) -> list[list[MediaInfo]]:
    """A row's media, in one list for each file."""
    found: list[list[MediaInfo]] = []
    for info in infos:
        if (part := part_of(info)) and part.position:
            found[-1].append(info)
        else:
            found.append([info])
    return found


class PartedFile:
    """A document or a video on this machine's disk."""

    def __init__(self, source: str | IO[bytes], format: Format, config: MediaConfig) -> None:
        """`source` is a path, or a named temporary file that lasts as long as this."""
        self._source, self._config = source, config
        self.kind, self._reader = format.kind, format.reader
        self.path = source if isinstance(source, str) else source.name
        status = os.stat(self.path)
        self._size = status.st_size
        self._version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    @classmethod
    def at(cls, uri: str, format: Format, config: MediaConfig) -> PartedFile:
        if storage.is_local(uri):
            return cls(storage.absolute(uri), format, config)
        with storage.open_file(uri, _CHUNK_BYTES) as file:
            return cls.copied(iter(lambda: file.read(_CHUNK_BYTES), b""), format, config)

    @classmethod
    def copied(cls, chunks: Iterable[bytes], format: Format, config: MediaConfig) -> PartedFile:
        copy = tempfile.NamedTemporaryFile(prefix="mmpipe-")  # noqa: SIM115
        copy.writelines(chunks)
        copy.flush()
        return cls(copy, format, config)

    def read(self) -> bytes:
        return storage.read_bytes(self.path)

    @functools.cached_property
    def digest(self) -> str:
        return _hash_file(self.path, self._version)

    @functools.cached_property
    def length(self) -> float:
        """In pages or in seconds."""
        return self._ask("length")

    def identify(self, where: float, position: int, dedupe: DedupeConfig) -> tuple[MediaInfo, Found]:
        """The page of this number, or the frame that shows at this time."""
        found: Found = self._ask("find", where, dedupe.by == "pixels")
        key = found.key or hash_values("part", self.digest, found.address, found.size, self._config.background_rgb)
        info = MediaInfo(key, "image", *found.size, f"{self.digest}#{Part(position, found.address, found.seconds)}")
        if dedupe.near or self._config.measure:
            scale = min(1, _JUDGED_SIDE / max(found.size))
            picture = self.draw(info, (max(1, round(info.width * scale)), max(1, round(info.height * scale))))
            stored = (self._ask("format"), 1) if self._config.measure else None
            info = image.judged(info, picture, bool(dedupe.near), stored, self._size)
        return info, found

    def draw(self, info: MediaInfo, size: Size) -> np.ndarray:
        part = part_of(info)
        assert part is not None
        return self._ask("draw", part.address, size)

    def _ask(self, name: str, *arguments: object) -> Any:
        return _child.call(_answer, ((self._reader, self.path, self._version, self._config), name, arguments), {})


@functools.lru_cache(64)
def _hash_file(path: str, version: object) -> str:
    """The pieces of a long file that one worker takes share this."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


_child = Child()
_open: dict[object, Container] = {}  # in the child


def _answer(file: tuple[str, str, object, MediaConfig], name: str, arguments: tuple[object, ...]) -> Any:
    reader, path, _, config = file
    try:
        module = importlib.import_module(f"{__name__}.{reader.lower()}")
    except ImportError as error:
        raise ConfigError(f"The input holds documents or video, which needs: pip install {error.name}.") from None
    try:
        with cpu_limit(config.max_render_seconds):
            if file not in _open:
                while _open:
                    _open.popitem()[1].close()
                _open[file] = getattr(module, reader)(path, config)
            found = getattr(_open[file], name)
            return found(*arguments) if arguments else found
    except RowError:
        raise
    except (FileNotFoundError, PermissionError):
        raise RowError("unreadable", "it went away while it was read", transient=True) from None
    except Exception as error:  # decoders raise many types on bad data
        reason = str(getattr(error, "strerror", None) or error).strip().rstrip(".")
        raise RowError("undecodable", f"it cannot be decoded ({reason})") from None
