"""Where a model's or an adapter's files live: a local folder, the Hugging Face Hub or a bucket."""

import contextlib
import json
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import file_digest
from pathlib import Path
from typing import Any

from pipeline.errors import ConfigError, MmpipeError
from pipeline.io import storage
from pipeline.io.keys import hash_values
from pipeline.models.excerpts import RANGE_BYTES, excerpt

COMMIT = "[0-9a-f]{40}"

_PARALLEL_FILES = 8
_SUPPORT_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
_TRAINING_LOGS = {"trainer_state.json", "all_results.json", "train_results.json", "eval_results.json"}
_PAPERS = r"(?i)(licen[cs]e|notice|readme|requirements|use_policy).*\.txt"
# Best first. Only the first kind that a folder holds is used.
_WEIGHT_KINDS = (r"(?!consolidated).*\.safetensors", r".*\.safetensors", r"(pytorch|adapter)_model.*\.bin")


def cache_root() -> Path:
    if chosen := os.environ.get("MMPIPE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mmpipe"


def is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin"))


class Store(ABC):
    """The files at the top of one location, pinned when it is opened. Valid on any node."""

    location: str
    names: tuple[str, ...]  # configuration, tokenizer and code, and the weights in one format
    identity: str

    def fetch(self, name: str, prefixes: tuple[str, ...] | None = None) -> Path:
        """The file's path on this node. All of a store's whole files share one folder.

        With `prefixes`, a file of weights need hold only the tensors whose names start with one.
        """
        try:
            return self._fetch(name) if prefixes is None else self._fetch_tensors(name, prefixes)
        except MmpipeError:
            raise
        except Exception as error:  # each storage client raises types of its own
            raise MmpipeError(f"Cannot fetch {name} of {self.location}: {_cause(error)}") from error

    def fetch_all(self, names: Sequence[str], prefixes: tuple[str, ...] | None = None) -> list[Path]:
        with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            return list(pool.map(partial(self.fetch, prefixes=prefixes), names))

    @abstractmethod
    def _fetch(self, name: str) -> Path: ...

    def _fetch_tensors(self, name: str, prefixes: tuple[str, ...]) -> Path:
        return self._fetch(name)

    def _excerpt_path(self, name: str, prefixes: tuple[str, ...]) -> Path:
        return cache_root() / "tensors" / hash_values(self.identity, name, prefixes)


class FolderStore(Store):
    def __init__(self, folder: Path, hashed: bool = True) -> None:
        """Unless it is `hashed`, no weights are read, and the identity must not go into a stored key."""
        self.location = str(folder)
        self.names = _wanted(path.name for path in folder.iterdir() if path.is_file())
        with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            digests = list(pool.map(_digest, (folder / name for name in self.names if hashed or not is_weights(name))))
        self.identity = hash_values(self.names, digests)

    def _fetch(self, name: str) -> Path:
        path = Path(self.location, name)
        if not path.is_file():
            raise MmpipeError(f"{path} is not on this node: put the folder on every node, or use a hub id or a bucket.")
        return path


class HubStore(Store):
    def __init__(self, repository: str, revision: str | None, anchor: str) -> None:
        from huggingface_hub import hf_hub_download

        self.location = repository
        # Asking by revision records its commit in the hub cache, which is what answers when offline.
        snapshot = Path(hf_hub_download(repository, anchor, revision=revision)).parent
        self._commit = self.identity = snapshot.name  # a run may change the identity for an equal commit
        try:
            self.names = _wanted(_hub_files(repository, self._commit))
        except Exception:  # offline, which is fine if another tool filled the cache
            self.names = _wanted(path.name for path in snapshot.iterdir() if path.is_file())
            if not any(map(is_weights, self.names)):
                raise

    def _fetch(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.location, name, revision=self._commit))

    def _fetch_tensors(self, name: str, prefixes: tuple[str, ...]) -> Path:
        from huggingface_hub import try_to_load_from_cache

        if isinstance(whole := try_to_load_from_cache(self.location, name, revision=self._commit), str):
            return Path(whole)
        path = self._excerpt_path(name, prefixes)
        if not path.exists() and not self._serves_ranges(name):
            return self._fetch(name)
        return _cached(path, excerpt(partial(self._read, name), prefixes))

    def _serves_ranges(self, name: str) -> bool:
        """Some mirrors of the hub send only whole files."""
        from huggingface_hub.utils import hf_raise_for_status, http_stream_backoff

        with http_stream_backoff(**self._range_request(name, 0, 1)) as response:
            hf_raise_for_status(response)
            return response.status_code == 206

    def _read(self, name: str, start: int, end: int) -> bytes:
        from huggingface_hub.utils import hf_raise_for_status, http_backoff

        hf_raise_for_status(response := http_backoff(**self._range_request(name, start, end)))
        return response.content

    def _range_request(self, name: str, start: int, end: int) -> dict[str, Any]:
        from huggingface_hub import constants, hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        url = hf_hub_url(self.location, name, revision=self._commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        return {"method": "GET", "url": url, "headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}


class BucketStore(Store):
    def __init__(self, uri: str) -> None:
        self.location = storage.absolute(uri)
        entries = storage.walk(self.location, lambda name: "/" not in name)
        self.names = _wanted(entries)
        self._versions = {name: entries[name].version for name in self.names}
        self.identity = hash_values(self._versions)

    def _fetch(self, name: str) -> Path:
        return _cached(cache_root() / "models" / self.identity / name, self._download(name, None))

    def _fetch_tensors(self, name: str, prefixes: tuple[str, ...]) -> Path:
        if (whole := cache_root() / "models" / self.identity / name).exists():
            return whole
        return _cached(self._excerpt_path(name, prefixes), self._download(name, prefixes))

    def _download(self, name: str, prefixes: tuple[str, ...] | None) -> Iterator[bytes]:
        uri = storage.join(self.location, name)
        with storage.open_file(uri, buffer=1) as source:

            def read(start: int, end: int) -> bytes:
                source.seek(start)
                return source.read(end - start)

            yield from iter(partial(source.read, RANGE_BYTES), b"") if prefixes is None else excerpt(read, prefixes)
        if storage.describe(uri).version != self._versions[name]:
            raise MmpipeError(f"{storage.redact(uri)} changed while the job ran: run it again.")


def hub_contents(repository: str, commit: str) -> str | None:
    """A hash of the commit's files that can change an answer. None if it is not there, or the hub is turned off."""
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

    try:
        files = _hub_files(repository, commit)
    except OfflineModeIsEnabled:
        return None
    except Exception as error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code == 404:
            return None
        raise MmpipeError(f"Cannot list the files of {repository} at {commit}: {_cause(error)}") from error
    return hash_values({name: files[name] for name in _wanted(files) if not re.fullmatch(_PAPERS, name)})


def _hub_files(repository: str, commit: str) -> dict[str, str]:
    """Git's hash of each file at the top of a commit."""
    from huggingface_hub import RepoFile, list_repo_tree

    note = cache_root() / "trees" / hash_values(repository, commit)
    with contextlib.suppress(OSError, ValueError):
        return json.loads(note.read_text())
    entries = list_repo_tree(repository, revision=commit)
    files = {entry.path: entry.blob_id for entry in entries if isinstance(entry, RepoFile)}
    _remember(note, json.dumps(files))
    return files


def _cached(path: Path, chunks: Iterator[bytes]) -> Path:
    """A file in the node's cache. Of the processes that miss it, one reads `chunks`."""
    from filelock import FileLock

    if path.exists():
        return path
    unfinished = cache_root() / "downloads" / path.relative_to(cache_root())
    for folder in (path.parent, unfinished.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{unfinished}.lock"):
        if not path.exists():
            try:
                with unfinished.open("wb") as copy:
                    copy.writelines(chunks)
                    copy.flush()
                    os.fsync(copy.fileno())
                unfinished.replace(path)
            finally:
                unfinished.unlink(missing_ok=True)
    return path


def open_store(location: str, revision: str | None, anchor: str, setting: str, hashed: bool = True) -> Store:
    """Open a location that must hold the file `anchor`. Errors name `setting`."""
    named = f"{setting} {storage.redact(location)!r}"
    if _is_hub_id(location):
        with _refusing(f"{named} is not a folder, nor a hub id that can be fetched"):
            return HubStore(location, revision, anchor)
    if revision is not None:
        raise ConfigError(f"model.revision applies to hub ids only, and {named} is not one.")
    with _refusing(f"{named} cannot be read"):
        if storage.is_local(location):
            folder = Path(storage.absolute(location))
            if (folder / anchor).is_file():
                return FolderStore(folder, hashed)
        elif anchor in (bucket := BucketStore(location)).names:
            return bucket
    raise ConfigError(f"{named} is not a folder that holds {anchor}.")


def store_at_hand(location: str, revision: str | None, anchor: str, setting: str) -> Store | None:
    """The location's files if they are on this machine, opened without the network and without reading weights."""
    if _is_hub_id(location):
        from huggingface_hub import try_to_load_from_cache

        with _refusing(f"{setting} {location!r} is not a folder, nor a hub id"):
            cached = try_to_load_from_cache(location, anchor, revision=revision)
        store = FolderStore(Path(cached).parent, hashed=False) if isinstance(cached, str) else None
        return store if store and _has_all_weights(store.names) else None  # else more files may be on the hub
    if not (storage.is_local(location) and os.path.exists(storage.absolute(location))):
        return None
    return open_store(location, revision, anchor, setting, hashed=False)


def _has_all_weights(names: Sequence[str]) -> bool:
    weights = list(filter(is_weights, names))
    numbered = re.search(r"-of-(\d+)\.", weights[0]) if weights else None
    return len(weights) >= (int(numbered[1]) if numbered else 1)


def _is_hub_id(location: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", location)) and not os.path.exists(location)


@contextlib.contextmanager
def _refusing(sentence: str) -> Iterator[None]:
    try:
        yield
    except MmpipeError:
        raise
    except Exception as error:
        raise ConfigError(f"{sentence}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    """The hub's client opens its errors with a status line and gives the cause on the next."""
    lines = [line for line in str(error).splitlines() if line.strip()]
    return storage.redact(" ".join(lines[:2])) or type(error).__name__


def _wanted(names: Iterable[str]) -> tuple[str, ...]:
    top = [name for name in names if "/" not in name and not name.startswith(".")]
    support = [name for name in top if name.endswith(_SUPPORT_SUFFIXES) and name not in _TRAINING_LOGS]
    kinds = ([name for name in top if re.fullmatch(kind, name)] for kind in _WEIGHT_KINDS)
    return tuple(sorted(support + next(filter(None, kinds), [])))


def _digest(path: Path) -> str:
    """SHA-256 of a file, remembered for as long as the file system says that it is untouched."""
    stat = path.stat()
    stamp = hash_values(str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    note = cache_root() / "digests" / stamp
    with contextlib.suppress(OSError):
        return note.read_text()
    settled = time.time() - stat.st_ctime > 2  # a write within the same clock tick would leave no trace
    with path.open("rb") as file:
        digest = file_digest(file, "sha256").hexdigest()
    if settled and is_weights(path.name):
        _remember(note, digest)
    return digest


def _remember(note: Path, text: str) -> None:
    with contextlib.suppress(OSError):  # a read-only cache only costs time
        storage.write_bytes(str(note), text.encode())
