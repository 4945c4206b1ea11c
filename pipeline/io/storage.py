"""Files by URI, on a local disk or in any store that fsspec reaches.

Faults are OSErrors: FileNotFoundError for what is absent, StorageError once a store has failed for good.
"""

from __future__ import annotations

import contextlib
import io
import os
import random
import re
import shutil
import stat
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar, cast
from urllib.parse import unquote

from pipeline.errors import ConfigError

T = TypeVar("T")

ATTEMPTS = 4
FIRST_DELAY = 0.5  # seconds, doubled at each attempt
MISSING = "missing"  # the version of a file that was named or listed, but cannot be found

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_ALIASES = {"s3a": "s3", "s3n": "s3"}
_PACKAGES = {
    "s3": "s3fs",
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "adlfs"),
    "hf": "huggingface-hub",
}
_USERINFO = re.compile(r"(?<=://)[^/\s@:\[]*:(?!\d+[/?])[^\s@]*@|(?:(?<=http://)|(?<=https://))[^/\s@]+@")
_QUERY = re.compile(r"\?[^\s'\"<>=?]+=[^\s'\"<>]*")


class StorageError(OSError):
    """A store failed, and trying again did not help. The message holds no secret."""

    passing = False  # an outage, as opposed to a refusal


@dataclass(frozen=True)
class FileInfo:
    uri: str
    size: int
    version: str  # the ETag, or size and time


def scheme(uri: str) -> str:
    match = _SCHEME.match(uri)
    return _ALIASES.get(match[1].lower(), match[1].lower()) if match else "file"


def is_local(uri: str) -> bool:
    return scheme(uri) == "file"


def is_web(uri: str) -> bool:
    return scheme(uri) in ("http", "https")


def absolute(uri: str) -> str:
    if not is_local(uri):
        return f"{scheme(uri)}://{uri.partition('://')[2]}".rstrip("/")
    if _SCHEME.match(uri):
        uri = uri.partition("://")[2].removeprefix("localhost")
        uri = uri if os.path.lexists(uri) else unquote(uri)
    return os.path.abspath(os.path.expanduser(uri))


def join(uri: str, *parts: str) -> str:
    return "/".join([uri.rstrip("/"), *(part.strip("/") for part in parts)]) if parts else uri


def redact(text: str) -> str:
    """The text without the passwords and query strings of any URLs in it."""
    return _QUERY.sub("", _USERINFO.sub("", text))


def read_bytes(uri: str) -> bytes:
    if is_local(uri):
        with open(absolute(uri), "rb") as file:
            return file.read()
    return _call(uri, lambda store, path: store.cat_file(path))


def read_head(uri: str, count: int, size: int = 0) -> bytes:
    """At most `count` bytes from the start of a regular file. `size` is the file's, if a listing gave it."""
    if is_local(uri):
        size = describe(uri).size
        with open(absolute(uri), "rb") as file:
            return file.read(min(count, size))
    if scheme(uri) != "s3":
        count = size = min(count, describe(uri).size)

    def read(store: Any, path: str) -> bytes:
        try:
            data = store.cat_file(path, start=0, end=count) if count else b""
        except OSError as error:
            if _status(error) != 416:  # an empty object has no range
                raise
            data = b""
        _check_arrived(len(data), min(count, size))
        return data

    return _call(uri, read)


def write_bytes(uri: str, data: bytes) -> None:
    """Readers see the old file or the whole new one."""
    if is_local(uri):
        _publish(absolute(uri), data, os.replace)
    else:
        _call(uri, lambda store, path: store.pipe_file(path, data))


def create_bytes(uri: str, data: bytes) -> bool:
    """Write a file unless it exists, and say whether this call did. Rivals must write different bytes."""

    def create(store: Any, path: str) -> None:
        try:
            store.pipe_file(path, data, mode="create")
        except OSError as error:
            if _status(error) == 412:
                raise FileExistsError(path) from None
            raise

    try:
        if is_local(uri):
            _publish(absolute(uri), data, _link)
        else:
            _call(uri, create)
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
            folder = _open_store(uri)[1].rstrip("/") + "/"
            listed = _call(uri, lambda store, path: store.ls(path, detail=True))
            names = [
                info["name"][len(folder) :]
                for info in listed
                if info["type"] == "file" and info["name"].startswith(folder)
            ]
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
    info = _call(uri, lambda store, path: store.info(path))
    if info["type"] == "directory":
        raise IsADirectoryError(f"{redact(uri)} is a folder")
    return _entry(uri, info)


def walk(uri: str, wanted: Callable[[str], bool], depth: int | None = None) -> dict[str, FileInfo]:
    """Files under a folder, by relative path. `wanted` sees each path, and each folder's that is listed apart."""
    if is_local(uri):
        return dict(_walk_local(absolute(uri), "", wanted, depth, frozenset()))
    folder = _open_store(uri)[1].rstrip("/") + "/"

    def find(store: Any, path: str) -> dict[str, dict[str, Any]]:
        if depth is None and scheme(uri) in _PACKAGES:  # these list a whole tree in one stream
            return store.find(path, detail=True)
        return _find(store, path, lambda inner: wanted(inner[len(folder) :].rstrip("/")), depth)

    try:
        listed = _call(uri, find)
    except FileNotFoundError:
        return {}
    named = ((path[len(folder) :], info) for path, info in listed.items() if path.startswith(folder))
    return {
        name: _entry(join(uri, name), info)
        for name, info in named
        if name and not name.endswith("/") and info["type"] == "file" and wanted(name)
    }


def remove(uris: Iterable[str]) -> None:
    for uri in uris:
        with contextlib.suppress(FileNotFoundError):
            if is_local(uri):
                os.remove(absolute(uri))
            else:
                _call(uri, lambda store, path: store.rm_file(path))


def remove_tree(uri: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if is_local(uri):
            shutil.rmtree(absolute(uri))
        elif paths := _call(uri, lambda store, path: store.find(path)):
            # Stores delete in bulk, but read these characters as patterns.
            odd = {path for path in paths if re.search(r"[*?\[]", path)}
            remove(f"{scheme(uri)}://{path}" for path in odd)
            if plain := [path for path in paths if path not in odd]:
                _call(uri, lambda store, _: store.rm(plain))


def open_file(uri: str, buffer: int = 1 << 20) -> BinaryIO:
    """A seekable reader, which asks a store for `buffer` bytes or more at a time."""
    if is_local(uri):
        return open(absolute(uri), "rb")
    if is_web(uri):
        return _call(uri, _download)
    file = _call(uri, lambda store, path: store.open(path, "rb", cache_type="none"))
    return cast(BinaryIO, io.BufferedReader(_RetryingReader(uri, file), buffer))


class _RetryingReader(io.RawIOBase):
    def __init__(self, uri: str, file: Any) -> None:
        self._uri = uri
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readall(self) -> bytes:
        return self._read(-1)

    def readinto(self, target: Any) -> int:
        data = self._read(len(target))
        target[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()

    def _read(self, count: int) -> bytes:
        start = self._file.tell()

        def read() -> bytes:
            self._file.seek(start)
            data = self._file.read(count)
            size = getattr(self._file, "size", None) or 0
            _check_arrived(start + len(data), size if count < 0 else min(size, start + count))
            return data

        return _retry(self._uri, read)


def _download(store: Any, path: str) -> BinaryIO:
    """Web servers need not serve ranges."""
    with contextlib.ExitStack() as cleanup:
        copy = cleanup.enter_context(tempfile.TemporaryFile())
        size = store.info(path)["size"]
        with store.open(path, "rb", block_size=0, size=size) as source:
            shutil.copyfileobj(source, copy, 1 << 20)
        if size is None and not copy.tell():
            raise ConnectionError("the download is empty, and the server does not say that the file is")
        _check_arrived(copy.tell(), size or 0)
        copy.seek(0)
        cleanup.pop_all()
    return cast(BinaryIO, copy)


def _check_arrived(arrived: int, expected: int) -> None:
    """A connection that closes early looks like the end of the file."""
    if arrived < expected:
        raise ConnectionError(f"the download ended after {arrived:,} of {expected:,} bytes")


def _open_store(uri: str) -> tuple[Any, str]:
    import fsspec

    name = scheme(uri)
    try:
        kind = fsspec.get_filesystem_class(name)
    except ImportError as error:
        hint = f"pip install {_PACKAGES[name]}" if name in _PACKAGES else str(error).rstrip(".")
        raise ConfigError(f"{name}:// needs a package that is not installed: {hint}.") from None
    except ValueError:
        raise ConfigError(f"{name}:// is not a known kind of storage: use a path, s3:// or gs://.") from None
    uri = absolute(uri)
    options = kind._get_kwargs_from_urls(uri)
    if name == "s3":
        if re.match(r"s3://(?!arn:)[^/]*[:@]", uri):
            raise ConfigError(
                "An s3:// URI holds only a bucket and a key: give credentials and the endpoint through "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL, or a profile."
            )
        # fsspec keeps one client for each set of options, so these name the account that it was made for.
        account = hash(tuple(item for item in os.environ.items() if item[0].startswith("AWS_")))
        options |= {"use_listings_cache": False, "config_kwargs": _s3_options(account)}
    elif is_web(uri):
        options |= {"encoded": "%" in uri, "client_kwargs": {"trust_env": True}}
    store = kind(**options)
    store.invalidate_cache()
    return store, kind._strip_protocol(uri)


def _s3_options(account: int) -> dict[str, Any]:
    return {
        "max_pool_connections": 32,
        "retries": {"total_max_attempts": 1},  # s3fs and _retry both retry already
        "user_agent_extra": f"mmpipe/{account % 0xFFFFFF:x}",
    }


def _call(uri: str, action: Callable[[Any, str], T]) -> T:
    store, path = _open_store(uri)
    return _retry(uri, lambda: action(store, path))


def _retry(uri: str, action: Callable[[], T]) -> T:
    attempt = 1
    while True:
        try:
            return action()
        except Exception as caught:
            error = caught
            # fsspec calls a URL missing whatever went wrong with it.
            if is_web(uri) and isinstance(error, FileNotFoundError) and _status(error) not in (404, 410):
                error = cast(Exception, error.__cause__ or error)
            if isinstance(error, FileNotFoundError | FileExistsError | IsADirectoryError):
                raise type(error)(redact(uri)) from None
            if attempt == ATTEMPTS or not _is_passing(error):
                failure = StorageError(f"{redact(uri)}: {redact(str(error)) or type(error).__name__}")
                failure.passing = _is_passing(error)
                raise failure from None
        time.sleep(FIRST_DELAY * 2 ** (attempt - 1) * random.uniform(0.5, 1.5))
        attempt += 1


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind a client's error, if it has one."""
    while error is not None:
        response = getattr(error, "response", None)
        if isinstance(response, dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        for status in (getattr(error, "status", None), getattr(response, "status_code", None)):
            if isinstance(status, int):
                return status
        error = error.__cause__
    return None


def _is_passing(error: Exception) -> bool:
    if (status := _status(error)) is not None:
        return status in (408, 409, 429) or status >= 500
    lasting = ("NoCredentialsError", "ProfileNotFound", "ParamValidationError", "FileExpired")
    return type(error).__name__ not in lasting and not isinstance(
        error, PermissionError | ValueError | TypeError | NotImplementedError
    )


def _entry(uri: str, info: dict[str, Any]) -> FileInfo:
    size = int(info.get("size") or 0)
    marks = ("ETag", "etag", "md5Hash", "blob_id", "LastModified", "Last-Modified", "mtime", "created")
    mark = next((str(info[name]).strip('"') for name in marks if info.get(name)), "")
    return FileInfo(uri, size, f"{size}-{mark}")


def _find(store: Any, path: str, wanted: Callable[[str], bool], depth: int | None) -> dict[str, dict[str, Any]]:
    """fsspec's own `find`, where it goes folder by folder, takes one that it fails to list for an empty one."""
    found = {}
    for info in store.ls(path, detail=True):
        if info["type"] != "directory":
            found[info["name"]] = info
        elif info["name"].rstrip("/") != path.rstrip("/") and wanted(info["name"]) and depth != 1:
            with contextlib.suppress(FileNotFoundError):
                found |= _find(store, info["name"], wanted, depth and depth - 1)
    return found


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
