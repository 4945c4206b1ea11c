"""Object stores and web servers, through fsspec: opening them, and trying again when they fail."""

import contextlib
import io
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar, cast

from pipeline.errors import ConfigError
from pipeline.io.uris import absolute, is_web, redact, scheme

T = TypeVar("T")

ATTEMPTS = 4
FIRST_DELAY = 0.5  # seconds

_PACKAGES = {
    "s3": "s3fs",
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "adlfs"),
    "hf": "huggingface-hub",
}


class StorageError(OSError):
    """A store failed, and trying again did not help. The message holds no secret."""

    transient = False  # an outage, as opposed to a refusal


def is_outage(error: BaseException) -> bool:
    return isinstance(error, StorageError) and error.transient


def with_retries(action: Callable[[], T], attempts: int, delay: float, worth_it: Callable[[Any], bool]) -> T:
    """Try again after each error that is `worth_it`. The delay doubles each time, and varies a little."""
    import tenacity

    wait = tenacity.wait_exponential(delay) + tenacity.wait_random(-delay / 2, delay / 2)
    stop, retry = tenacity.stop_after_attempt(attempts), tenacity.retry_if_exception(worth_it)
    return tenacity.Retrying(wait=wait, stop=stop, retry=retry, reraise=True)(action)


def walk(uri: str, wanted: Callable[[str], bool], depth: int | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each file's path under the folder, with what the store says of it."""
    folder = _open_store(uri)[1].rstrip("/") + "/"

    def find(store: Any, path: str) -> dict[str, dict[str, Any]]:
        if depth is None and scheme(uri) in _PACKAGES:  # these list a whole tree in one stream
            return store.find(path, detail=True)
        return _find(store, path, lambda inner: wanted(inner[len(folder) :].rstrip("/")), depth)

    with contextlib.suppress(FileNotFoundError):
        for path, info in call(uri, find).items():
            name = path[len(folder) :] if path.startswith(folder) else ""
            if name and not name.endswith("/") and info["type"] == "file" and wanted(name):
                yield name, info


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


def open_file(uri: str, buffer: int) -> BinaryIO:
    if is_web(uri):
        return call(uri, _download)
    file = call(uri, lambda store, path: store.open(path, "rb", cache_type="none"))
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
            check_arrived(start + len(data), size if count < 0 else min(size, start + count))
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
        check_arrived(copy.tell(), size or 0)
        copy.seek(0)
        cleanup.pop_all()
    return cast(BinaryIO, copy)


def check_arrived(arrived: int, expected: int) -> None:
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


def call(uri: str, action: Callable[[Any, str], T]) -> T:
    store, path = _open_store(uri)
    return _retry(uri, lambda: action(store, path))


def _retry(uri: str, action: Callable[[], T]) -> T:
    def attempt() -> T:
        try:
            return action()
        except Exception as caught:
            error = caught
        # fsspec calls a URL missing whatever went wrong with it.
        if is_web(uri) and isinstance(error, FileNotFoundError) and http_status(error) not in (404, 410):
            error = cast(Exception, error.__cause__ or error)
        if isinstance(error, FileNotFoundError | FileExistsError | IsADirectoryError):
            raise type(error)(redact(uri))
        failure = StorageError(f"{redact(uri)}: {redact(str(error)) or type(error).__name__}")
        failure.transient = _may_recover(error)
        raise failure

    return with_retries(attempt, ATTEMPTS, FIRST_DELAY, is_outage)


def http_status(error: BaseException | None) -> int | None:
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


def _may_recover(error: Exception) -> bool:
    if (status := http_status(error)) is not None:
        return status in (408, 409, 429) or status >= 500
    permanent = ("NoCredentialsError", "ProfileNotFound", "ParamValidationError", "FileExpired")
    return type(error).__name__ not in permanent and not isinstance(
        error, PermissionError | ValueError | TypeError | NotImplementedError
    )
