"""Files by URI, on a local disk or in any store that fsspec reaches.

Failures are OSErrors: FileNotFoundError for what does not exist, StorageError once a store has failed for good.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from pipeline.io import remote
from pipeline.io.failures import StorageError, check_arrived, http_status
from pipeline.io.failures import is_outage as is_outage
from pipeline.io.remote import set_http_timeout as set_http_timeout
from pipeline.io.uris import absolute, is_local, join, redact, scheme
from pipeline.io.uris import is_web as is_web

MISSING = "missing"  # the version of a file that was named or listed, but cannot be found


@dataclass(frozen=True)
class FileInfo:
    uri: str
    size: int
    version: str  # the ETag, or size and time


def read_bytes(uri: str) -> bytes:
    if is_local(uri):
        with open(absolute(uri), "rb") as file:
            return file.read()
    return remote.call(uri, lambda store, path: store.cat_file(path))


def read_head(uri: str, count: int, size: int = 0) -> bytes:
    """At most `count` bytes from the start of a regular file. `size` is the file's, if a listing gave it."""
    if is_local(uri):
        size = describe(uri).size
        with open(absolute(uri), "rb") as file:
            return file.read(min(count, size))
    if is_web(uri):
        size = size or describe(uri).size
    elif scheme(uri) not in ("s3", "hf"):  # these may be asked for more than a file holds
        count = size = min(count, describe(uri).size)

    def read(store: Any, path: str) -> bytes:
        try:
            data = store.cat_file(path, start=0, end=count) if count else b""
        except OSError as error:
            if http_status(error) != 416:  # an empty object has no range
                raise
            data = b""
        check_arrived(len(data), min(count, size))
        return data

    return remote.call(uri, read)


def write_bytes(uri: str, data: bytes) -> None:
    """Readers see the old file or the whole new one."""
    if is_local(uri):
        _publish(absolute(uri), data, os.replace)
    else:
        remote.call(uri, lambda store, path: store.pipe_file(path, data))


def create_bytes(uri: str, data: bytes) -> bool:
    """Write a file unless it exists, and say whether this call did. Competing writers must write different bytes."""

    def create(store: Any, path: str) -> None:
        try:
            store.pipe_file(path, data, mode="create")
        except OSError as error:
            if http_status(error) == 412:
                raise FileExistsError(path) from None
            raise

    try:
        if is_local(uri):
            _publish(absolute(uri), data, _link)
        else:
            remote.call(uri, create)
    except FileExistsError:
        if is_local(uri):
            if not os.path.isdir(os.path.dirname(absolute(uri))):
                raise
            return False
        # A write whose reply was lost is sent again, here or inside the client, and then meets itself.
        with contextlib.suppress(FileNotFoundError):
            return read_bytes(uri) == data
        return False
    return True


def list_names(uri: str) -> list[str]:
    try:
        if is_local(uri):
            with os.scandir(absolute(uri)) as entries:
                names = [entry.name for entry in entries if entry.is_file()]
        else:
            names = [name for name, _ in remote.walk(uri, lambda name: True, 1)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(name for name in names if name and not (name[0] == "_" and name.endswith(".tmp")))


def describe(uri: str) -> FileInfo:
    """One file's size and version. Raises IsADirectoryError for a folder."""
    if is_local(uri):
        status = os.stat(absolute(uri))
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(f"{uri} is a folder")
        if not stat.S_ISREG(status.st_mode):
            raise StorageError(f"{uri} is not a regular file")
        return FileInfo(uri, status.st_size, f"{status.st_size}-{status.st_mtime_ns}")
    info = remote.call(uri, lambda store, path: store.info(path))
    if info["type"] == "directory":
        raise IsADirectoryError(f"{redact(uri)} is a folder")
    return _entry(uri, info)


def walk(uri: str, wanted: Callable[[str], bool], depth: int | None = None) -> dict[str, FileInfo]:
    """Files under a folder, by relative path. `wanted` sees each path, and each folder's that is listed apart."""
    if is_local(uri):
        return dict(_walk_local(absolute(uri), "", wanted, depth, frozenset()))
    return {name: _entry(join(uri, name), info) for name, info in remote.walk(uri, wanted, depth)}


def remove(uris: Iterable[str]) -> None:
    for uri in uris:
        with contextlib.suppress(FileNotFoundError):
            if is_local(uri):
                os.remove(absolute(uri))
            else:
                remote.call(uri, lambda store, path: store.rm_file(path))


def remove_tree(uri: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if is_local(uri):
            shutil.rmtree(absolute(uri))
        elif paths := remote.call(uri, lambda store, path: store.find(path)):
            # Stores delete in bulk, but read these characters as patterns.
            odd = {path for path in paths if re.search(r"[*?\[]", path)}
            remove(f"{scheme(uri)}://{path}" for path in odd)
            if plain := [path for path in paths if path not in odd]:
                remote.call(uri, lambda store, _: store.rm(plain))


def open_file(uri: str, buffer: int = 1 << 20) -> BinaryIO:
    """A seekable reader, which asks a store for `buffer` bytes or more at a time."""
    if is_local(uri):
        return open(absolute(uri), "rb")
    return remote.open_file(uri, buffer)


def _entry(uri: str, info: dict[str, Any]) -> FileInfo:
    size = int(info.get("size") or 0)
    marks = ("ETag", "etag", "md5Hash", "blob_id", "LastModified", "Last-Modified", "mtime", "created")
    mark = next((str(info[name]).strip('"') for name in marks if info.get(name)), "")
    return FileInfo(uri, size, f"{size}-{mark}")


def _walk_local(
    folder: str, prefix: str, wanted: Callable[[str], bool], depth: int | None, above: frozenset[str]
) -> Iterator[tuple[str, FileInfo]]:
    real = os.path.realpath(folder)
    if real in above or not os.path.isdir(folder):
        return
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if wanted(prefix + entry.name)]
    for entry in entries:
        name = prefix + entry.name
        if not os.path.isdir(entry.path):
            try:
                yield name, describe(entry.path)
            except OSError:  # a dead link is reported by whoever reads it
                yield name, FileInfo(entry.path, 0, MISSING)
        elif depth is None or depth > 1:
            yield from _walk_local(entry.path, name + "/", wanted, depth and depth - 1, above | {real})


def _publish(path: str, data: bytes, place: Callable[[str, str], None]) -> None:
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    temporary = os.path.join(folder, f"_{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        place(temporary, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(temporary)
    with contextlib.suppress(OSError):  # not every file system can sync a folder
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except FileExistsError:
        raise
    except OSError:  # no hard links here: claim the name, then fill it
        open(target, "xb").close()
        os.replace(source, target)
