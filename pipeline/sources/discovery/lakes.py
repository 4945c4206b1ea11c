"""Find the tables in a listing, and put their live files in the place of all that lies in their folders."""

import contextlib
import importlib
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from pipeline.config.input import InputConfig
from pipeline.errors import ConfigError, MmpipeError
from pipeline.io import storage
from pipeline.io.text import printable
from pipeline.sources.discovery.files import look_up
from pipeline.sources.formats import LAKES
from pipeline.sources.lakes.files import LiveFile
from pipeline.sources.listing import Listing
from pipeline.sources.prefetch import map_prefetching


@dataclass(frozen=True)
class Kind:
    title: str
    format: str | None  # also its module and its extra; None if it is refused
    log_file: str  # a pattern for the names in the log's folder


# By the name of the folder that holds the log. A table that has two logs is read by the first.
_KINDS = {
    "_delta_log": Kind("Delta Lake", "delta", r"\d{20}\.(json|checkpoint\..*)"),
    "metadata": Kind("Iceberg", "iceberg", r"(v\d+|\d+-[0-9a-f-]{36})(\.gz)?\.metadata\.json"),
    "_versions": Kind("Lance", "lance", r"\d+\.manifest"),
    ".hoodie": Kind("Hudi", None, r"hoodie\.properties"),
    "snapshot": Kind("Paimon", None, r"snapshot-\d+"),
}
_DATA = (".parquet", ".lance", ".orc", ".avro")
_PART_OF_A_TABLE = re.compile(r"data|.+=.*")


def keep_live_files(listing: Listing, config: InputConfig) -> dict[str, dict[str, Any]]:
    """Returns each live file's `detail`, whose `lake` is how the paths in its table's folder start."""
    details: dict[str, dict[str, Any]] = {}
    for folder, (log_folder, log) in _find_tables(listing, config).items():
        kind = _KINDS[log_folder]
        files = _live_files(kind, folder, log)
        # What is left in its folder is not the table's: pictures that its rows point at, say.
        inside = "" if listing.root.startswith(f"{folder}/") else f"{folder}/"[len(_prefix(listing)) :]
        for name in [name for name in listing.files if name.startswith(inside)]:
            if name.endswith(_DATA) or name.startswith(tuple(f"{inside}{each}/" for each in _KINDS)):
                del listing.files[name]
        details |= {name: {"lake": inside} | detail for name, detail in _add_files(listing, folder, files).items()}
        if not details and not listing.files:
            raise ConfigError(f"The {kind.title} table {_shown(folder)} has no rows that input.uri takes in.")
    if details:
        listing.files = dict(sorted(listing.files.items()))
    elif config.format in LAKES:
        raise ConfigError(f"input.format is {config.format}, but {_shown(config.uri)} is not such a table's folder.")
    return details


def _find_tables(listing: Listing, config: InputConfig) -> dict[str, tuple[str, list[str]]]:
    """For each table's folder, the folder of its log and the log's files."""
    if listing.named:
        folder, _, log_folder = listing.root.rpartition("/")
        log = [name for name in listing.files if re.fullmatch(_KINDS["metadata"].log_file, name)]
        if log_folder != "metadata" or len(log) != 1:
            return {}
        listing.root, listing.files = folder, {}  # an Iceberg table, as of the metadata file that was named
        return {folder: (log_folder, log)}
    data = [name for name in listing.files if name.endswith(_DATA)]
    if config.format == "folder" or not (data or listing.whole_folder):
        return {}
    if example := next((name for name in data if posixpath.basename(name).startswith("ducklake-")), None):
        raise _refusal("DuckLake", posixpath.dirname(_prefix(listing) + example))
    tables: dict[str, tuple[str, list[str]]] = {}
    for uri in sorted(_possible_logs(listing, data), key=lambda uri: list(_KINDS).index(posixpath.basename(uri))):
        folder, _, log_folder = uri.rpartition("/")
        # A job need not be allowed to list what lies above its input.
        with contextlib.suppress(*(() if uri.startswith(_prefix(listing)) else (OSError,))):
            if log := [name for name in storage.list_names(uri) if re.fullmatch(_KINDS[log_folder].log_file, name)]:
                tables.setdefault(folder, (log_folder, log))
    return dict(sorted(tables.items()))


def _possible_logs(listing: Listing, data: list[str]) -> Iterator[str]:
    seen = listing.hidden | {name.rpartition("/")[0] for name in listing.nearby if not name.endswith(_DATA)}
    for folder, _, last in (name.rpartition("/") for name in seen):
        inside = f"{folder}/".lstrip("/")
        if last in _KINDS and (listing.whole_folder or any(name.startswith(inside) for name in data)):
            yield f"{_prefix(listing)}{inside}{last}"
    folder = listing.root
    while data and _PART_OF_A_TABLE.fullmatch(posixpath.basename(folder)):
        folder = posixpath.dirname(folder)
        if folder.endswith(":"):  # above a bucket
            return
        yield from (storage.join(folder, name) for name in _KINDS)


def _live_files(kind: Kind, folder: str, log: list[str]) -> list[LiveFile]:
    if kind.format is None:
        raise _refusal(kind.title, folder)
    table = f"The {kind.title} table {_shown(folder)}"
    try:
        module = importlib.import_module(f"pipeline.sources.lakes.{kind.format}")
    except ImportError:
        raise ConfigError(
            f"{table} needs a package that is not installed: pip install 'mmpipe[{kind.format}]'."
        ) from None
    try:
        return list(module.live_files(folder, log))
    except Exception as error:  # each library has types of its own
        reason = printable(storage.redact(" ".join(str(error).split())))[:300].rstrip(".") or type(error).__name__
        fault = ConfigError if storage.is_local(folder) else MmpipeError  # a store's failure may be temporary
        raise fault(f"{table} cannot be read ({reason}).") from None


def _add_files(listing: Listing, folder: str, files: list[LiveFile]) -> dict[str, dict[str, Any]]:
    whole = listing.whole_folder or listing.named
    chosen = {}
    for file in files:
        name = file.uri.removeprefix(_prefix(listing))
        if name != file.uri:
            wanted = listing.matches(name)
        else:  # a table may hold files from anywhere, but an input inside it takes only its own
            name, wanted = name.partition("://")[2] or name, whole and not listing.root.startswith(f"{folder}/")
        if wanted and not listing.is_excluded(name):
            chosen[name] = file

    def describe(name: str) -> storage.FileInfo:
        entry = listing.nearby.get(name) or look_up(chosen[name].uri)[0]
        return replace(entry, version=f"{entry.version} {chosen[name].mark}") if chosen[name].mark else entry

    listing.files.update(
        zip(chosen, map_prefetching(describe, chosen, lambda name: name not in listing.nearby), strict=True)
    )
    return {name: file.detail for name, file in chosen.items()}


def _refusal(title: str, folder: str) -> ConfigError:
    return ConfigError(
        f"{_shown(folder)} is a {title} table, which is not supported, and its files alone hold deleted and "
        "replaced rows: export it as Parquet, or leave it out with input.exclude."
    )


def _prefix(listing: Listing) -> str:
    return listing.root.rstrip("/") + "/"


def _shown(uri: str) -> str:
    return printable(storage.redact(uri))
