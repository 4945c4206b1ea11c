"""Object stores and web servers, through fsspec: opening them, and trying again when they fail."""

import contextlib
import io
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar, cast

from pipeline.errors import ConfigError
from pipeline.io.failures import LONGEST_WAIT, check_arrived, is_outage, translate, with_retries
from pipeline.io.uris import absolute, is_web, scheme

T = TypeVar("T")

ATTEMPTS = 4
FIRST_DELAY = 0.5  # seconds

_PACKAGES = {
    "s3": "s3fs",
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "adlfs"),
    "hf": "huggingface-hub",
}

_http_timeout = 30.0


def set_http_timeout(seconds: float) -> None:
    """How long this process waits for a web server that holds files."""
    global _http_timeout
    _http_timeout = seconds


def walk(uri: str, wanted: Callable[[str], bool], depth: int | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each file's path under the folder, with what the store says of it."""
    store, root = _open_store(uri)
    top = root.rstrip("/") + "/"
    in_one_stream = depth is None and scheme(uri) in _PACKAGES

    def entries(folder: str) -> list[dict[str, Any]]:
        if scheme(uri) == "s3":
            return _list_s3(uri, store, folder, "" if in_one_stream else "/")
        if not in_one_stream:
            return _retry(uri, lambda: store.ls(folder, detail=True))
        found = _retry(uri, lambda: store.find(folder, detail=True))
        return list(found.values()) if isinstance(found, dict) else []  # adlfs gives a file's bare name

    # fsspec's own `find`, where it goes folder by folder, takes one that it fails to list for an empty one.
    def visit(folder: str, levels: int | None) -> Iterator[tuple[str, dict[str, Any]]]:
        with contextlib.suppress(FileNotFoundError):
            for info in entries(folder):
                name = info["name"][len(top) :] if info["name"].startswith(top) else ""
                if info["type"] == "file":
                    if name and not name.endswith("/") and wanted(name):
                        yield name, info
                elif info["type"] == "directory" and info["name"].rstrip("/") != folder.rstrip("/"):  # noqa: SIM102
                    if not in_one_stream and wanted(name.rstrip("/")) and levels != 1:
                        yield from visit(info["name"], levels and levels - 1)

    return visit(root, depth)


def _list_s3(uri: str, store: Any, folder: str, delimiter: str) -> list[dict[str, Any]]:
    """A page that fails is asked for again, where s3fs would lose the pages before it."""
    bucket, _, key = folder.rstrip("/").partition("/")
    request = {"Bucket": bucket, "Prefix": key and f"{key}/", "Delimiter": delimiter, **store.req_kw}
    found: list[dict[str, Any]] = []
    while True:
        page = _retry(uri, lambda: store.call_s3("list_objects_v2", **request))
        for each in page.get("Contents", ()):
            found.append(each | {"name": f"{bucket}/{each['Key']}", "type": "file", "size": each["Size"]})
        for each in page.get("CommonPrefixes", ()):
            found.append({"name": f"{bucket}/{each['Prefix']}", "type": "directory"})
        if not page.get("IsTruncated"):
            return found
        request["ContinuationToken"] = page["NextContinuationToken"]


def open_file(uri: str, buffer: int) -> BinaryIO:
    if is_web(uri):
        return call(uri, lambda store, path: store.download(path))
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
        from pipeline.io.web_store import WebStore

        kind, options = WebStore, {"patience": _http_timeout, "encoded": "%" in uri}
    elif name == "hf" and not uri.startswith("hf://buckets/"):
        from pipeline.io.hub_store import HubStore

        kind = HubStore
    store = _retry(uri, lambda: kind(**options))
    store.invalidate_cache()
    return store, kind._strip_protocol(uri)


def _s3_options(account: int) -> dict[str, Any]:
    return {
        "max_pool_connections": 32,
        "retries": {"mode": "standard"},  # it repeats one request of an upload, where _retry repeats them all
        "user_agent_extra": f"mmpipe/{account % 0xFFFFFF:x}",
    }


def call(uri: str, action: Callable[[Any, str], T]) -> T:
    store, path = _open_store(uri)
    return _retry(uri, lambda: action(store, path))


def _retry(uri: str, action: Callable[[], T]) -> T:
    def attempt() -> T:
        try:
            return action()
        except Exception as error:
            raise translate(uri, error) from None

    def worth_it(error: Any) -> bool:
        return is_outage(error) and error.wait <= LONGEST_WAIT

    return with_retries(attempt, ATTEMPTS, FIRST_DELAY, worth_it, lambda error: error.wait)
