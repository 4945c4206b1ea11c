"""Get the bytes behind a row's reference, from the places that the job allows."""

from __future__ import annotations

import os
import posixpath
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING
from urllib.parse import quote

from pipeline.config.input import InputConfig
from pipeline.config.media import MediaConfig
from pipeline.errors import RowError
from pipeline.io import storage
from pipeline.io.keys import hash_bytes
from pipeline.media import check_size, identify
from pipeline.media.containers import HEAD_BYTES, Opened, container_of_bytes, container_of_name, opened_by
from pipeline.media.parts import PartedFile
from pipeline.sources import cells
from pipeline.sources.base import Blob

if TYPE_CHECKING:
    from pipeline.sources.rows.web import UrlFetcher

Reference = Blob | bytes | str
Content = bytes | PartedFile

_versions: ContextVar[dict[str, str] | None] = ContextVar("versions", default=None)


@contextmanager
def noting_versions(versions: dict[str, str] | None) -> Iterator[None]:
    """Loaders that are made inside note the version of each file that they read, by its URI."""
    token = _versions.set(versions)
    try:
        yield
    finally:
        _versions.reset(token)


class Loader:
    """Safe to share between threads."""

    def __init__(self, root: str, folder: str, config: InputConfig, limits: MediaConfig) -> None:
        self._folder = storage.absolute(config.base) if config.base else folder
        self._root = root
        self._allowed = [_canonical(place) for place in (root, config.base or root, *config.allow_paths)]
        self._config = config
        self._limits = limits
        self._opened = opened_by(config, limits)
        self._fetcher: UrlFetcher | None = None
        self._lock = threading.Lock()
        self._versions = _versions.get()

    def close(self) -> None:
        if self._fetcher is not None:
            self._fetcher.close()

    def is_fetched(self, reference: Reference) -> bool:
        """Whether it comes from the web, where a second read may give other bytes."""
        return isinstance(reference, str) and not cells.is_inline(reference) and storage.is_web(self._locate(reference))

    def is_remote(self, reference: Reference) -> bool:
        if not isinstance(reference, str):
            return isinstance(reference, Blob) and reference.remote
        return not cells.is_inline(reference) and not storage.is_local(self._locate(reference))

    def load(self, reference: Reference) -> Content:
        try:
            content = self._load(reference)
            return as_content(content, self._opened, self._limits) if isinstance(content, bytes) else content
        except (FileNotFoundError, NotADirectoryError):
            raise RowError("missing_file", "the file does not exist", transient=True) from None
        except IsADirectoryError:
            raise RowError("missing_file", "it is a folder, not a file") from None
        except OSError as error:
            raise RowError("unreadable", f"it cannot be read ({error.strerror or error})", transient=True) from None
        except ValueError:
            raise RowError("missing_file", "it is not a valid path") from None

    def _load(self, reference: Reference) -> Content:
        if isinstance(reference, Blob):
            check_size(reference.size or 1, self._limits)
            if reference.uri and reference.remote and not reference.size:  # its store did not say, or was down
                return storage.read_head(reference.uri, self._limits.max_bytes + 1)
            return (reference.uri and self._without_reading(reference.uri)) or reference.read()
        if isinstance(reference, bytes):
            return reference
        if cells.is_inline(reference):
            return cells.decode_inline(reference)
        uri = self._locate(reference)
        return self._fetch(uri) if storage.is_web(uri) else self._read(uri, reference.strip())

    def _without_reading(self, uri: str) -> PartedFile | None:
        """A document or a video that is named as one never passes through memory whole."""
        if not (self._opened and container_of_name(uri, self._opened)) or storage.is_web(uri):
            return None
        if not (format := container_of_bytes(storage.read_head(uri, HEAD_BYTES), self._opened)):
            return None
        check_size(storage.describe(uri).size, self._limits)
        return PartedFile.at(uri, format, self._limits)

    def _locate(self, text: str) -> str:
        text = text.strip()
        if "://" in text[:16] or text.startswith("/"):
            return text
        return storage.join(self._folder, quote(text) if storage.is_web(self._folder) else text)

    def _read(self, uri: str, text: str) -> Content:
        """Tries beside the shard, then from the root, then with Windows' separators turned."""
        places = [uri] if uri == text else [uri, storage.join(self._root, text)]
        *others, last = dict.fromkeys([*places, *(place.replace("\\", "/") for place in places)])
        try:
            return self._read_allowed(others[0] if others else last)
        except FileNotFoundError as missing:
            for place in [*others, last][1:]:
                try:
                    return self._read_allowed(place)
                except (FileNotFoundError, RowError):
                    continue
            raise missing

    def _read_allowed(self, path: str) -> Content:
        uri = _canonical(path)
        if not any(uri == place or uri.startswith(place.rstrip("/") + "/") for place in self._allowed):
            raise RowError("not_allowed", "it lies outside the input's folder: add its own to input.allow_paths")
        size = 0
        if storage.is_local(uri) or self._versions is not None:
            entry = storage.describe(uri)
            if self._versions is not None:  # a link may come to point elsewhere, so its own path is kept
                self._versions[storage.absolute(path) if storage.is_local(uri) else uri] = entry.version
            check_size(size := entry.size, self._limits)
        return self._without_reading(uri) or storage.read_head(uri, self._limits.max_bytes + 1, size)

    def _fetch(self, url: str) -> bytes:
        from pipeline.sources.rows.web import UrlFetcher

        with self._lock:
            self._fetcher = self._fetcher or UrlFetcher(self._config, self._limits.max_bytes, self._decode)
        return self._fetcher.get(url)

    def _decode(self, data: bytes) -> object:
        content = as_content(data, self._opened, self._limits)
        return identify(content, self._limits) if isinstance(content, bytes) else content.length


def as_content(data: bytes, opened: Opened, limits: MediaConfig) -> Content:
    if not (opened and (format := container_of_bytes(data[:HEAD_BYTES], opened))):
        return data
    check_size(len(data), limits)
    return PartedFile.copied([data], format, limits)


def digest_of(content: Content) -> str:
    return hash_bytes(content) if isinstance(content, bytes) else content.digest


def name_of(reference: Reference) -> str:
    """What to call it in a message."""
    if isinstance(reference, Blob):
        return reference.name
    if isinstance(reference, bytes) or cells.is_inline(reference):
        return ""
    text = reference.strip()
    return storage.redact(text.partition("?")[0] if "://" in text else text)[:300]


def _canonical(uri: str) -> str:
    """With links and `..` resolved."""
    uri = storage.absolute(uri)
    if storage.is_local(uri):
        return os.path.realpath(uri)
    scheme, _, path = uri.partition("://")
    return f"{scheme}://{posixpath.normpath('/' + path).lstrip('/')}"
