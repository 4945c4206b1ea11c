"""The files that a shard's rows point at, and whether any has been replaced since it was read."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache

import pyarrow as pa

from pipeline.io import storage, tables
from pipeline.io.keys import hash_bytes
from pipeline.records import Shard
from pipeline.sources.discovery import source_of
from pipeline.state.folder import StateFolder

_WORTH_LISTING = 32  # files of one shard in one folder of a bucket


def store_links(state: StateFolder, shard: Shard, versions: Mapping[str, str], earlier: str | None) -> str | None:
    """Add versions by URI to the `earlier` table, and name the result. Paths under the root survive its move."""
    if not versions:
        return earlier
    root = _root(shard)
    known = {uri.removeprefix(root): version for uri, version in versions.items()}
    known |= _read(state, earlier) if earlier else {}  # some rows still hold the earlier version
    paths = sorted(known)
    data = tables.to_parquet(pa.table({"path": paths, "version": [known[path] for path in paths]}))
    storage.write_bytes(state.index_file(name := hash_bytes(data)), data)
    return name


def replacement_finder(state: StateFolder) -> Callable[[Shard, str], str | None]:
    """Gives the first replaced file in a shard's table of links. One that is gone or unreachable keeps its answer."""

    @cache
    def listed(folder: str) -> dict[str, str]:
        with suppress(OSError):
            return {name: entry.version for name, entry in storage.walk(folder, lambda _: True, 1).items()}
        return {}

    def described(uri: str) -> str | None:
        with suppress(OSError):
            return storage.describe(uri).version
        return None

    def find(shard: Shard, links_id: str) -> str | None:
        root = _root(shard)
        folders: dict[str, dict[str, str]] = {}
        for path, version in _read(state, links_id).items():
            folder, _, name = (path if path.startswith("/") or "://" in path else root + path).rpartition("/")
            folders.setdefault(folder, {})[name] = version
        for folder, versions in folders.items():
            by_listing = len(versions) >= _WORTH_LISTING and not storage.is_local(folder)
            for name, version in versions.items():
                if (listed(folder).get(name) if by_listing else described(f"{folder}/{name}")) not in (version, None):
                    return f"{folder}/{name}"
        return None

    return find


def _read(state: StateFolder, links_id: str) -> dict[str, str]:
    return dict(zip(*tables.read_table(state.index_file(links_id)).to_pydict().values(), strict=True))


def _root(shard: Shard) -> str:
    return shard.uri.removesuffix(f"/{source_of(shard)}") + "/"
