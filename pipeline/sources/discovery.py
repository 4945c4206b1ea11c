"""From files to shards: choose each file's format, split the huge and bundle the tiny."""

import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline import storage
from pipeline.errors import ConfigError, MmpipeError
from pipeline.keys import hash_values
from pipeline.media.sniff import kind_of_name
from pipeline.records import Shard
from pipeline.sources import base, folder
from pipeline.sources.ahead import map_ahead
from pipeline.sources.config import InputConfig
from pipeline.sources.formats import format_of_contents, format_of_name, reader_class, suffix_of
from pipeline.sources.listing import LIST_SUFFIXES, MISSING, Listing, list_input
from pipeline.sources.roles import Roles
from pipeline.sources.text import printable

BUNDLE_FILES = 1000
MANY_FILES = 200  # above this, tiny tables are bundled
TINY_BYTES = 256 << 10
FEW_FILES = 16  # below this, text files are split by rows too, which means reading them here


def discover(
    config: InputConfig, previous: Sequence[Shard] = (), skip: Sequence[str] = (), skipped: Counter[str] | None = None
) -> list[Shard]:
    """The input's shards in order. `previous` is the last run's, and `skip` names folders to leave out.

    `skipped` counts the files that are in no shard, by suffix.
    """
    shown = printable(storage.redact(config.uri))
    try:
        listing = list_input(config, skip)
        formats, tables = _choose_formats(listing, config, previous)
    except base.READ_FAULTS as error:
        kind = MmpipeError if getattr(error, "passing", False) else ConfigError
        raise kind(f"The input {shown} cannot be read ({str(error).rstrip('.')}).") from None
    if all(listing.files[name].version == MISSING for name in formats):
        if listing.files and not formats:
            example = printable(next(iter(listing.files)))
            raise ConfigError(
                f"The input {shown} has no Parquet, tar, JSON, CSV, image or audio file "
                f"(it has {example}): set input.format if it is one of those."
            )
        advice = " that input.exclude leaves in" if config.exclude else ""
        raise ConfigError(f"The input {shown} matches no file{advice}: check input.uri.")

    media = [name for name, kind in formats.items() if kind == "folder"]
    files = {name: kind for name, kind in formats.items() if kind != "folder"}
    tiny = _choose_tiny(listing, files, previous)
    shards = _split_files(listing, {name: files[name] for name in files if name not in tiny}, config, previous)
    if tiny:
        members = [
            {"name": name, "size": entry.size, "version": entry.version, "format": files[name]}
            for name, entry in listing.files.items()
            if name in tiny
        ]
        shards += _bundle("bundle", listing, members, previous)
    if media:
        shards += _bundle("folder", listing, list(folder.list_members(listing, media, tables)), previous)
    return shards


def _choose_formats(
    listing: Listing, config: InputConfig, previous: Sequence[Shard]
) -> tuple[dict[str, str], dict[str, folder.Metadata]]:
    """The files to read with their formats, and the metadata tables of a folder."""
    names = list(listing.files)
    by_name = {name: format_of_name(name) for name in names}
    media = [name for name in names if "." in name and kind_of_name(name)]
    if config.format not in (None, "folder"):
        same = reader_class(config.format)
        fitting = [name for name, kind in by_name.items() if kind and reader_class(kind) is same]
        chosen = names if listing.named else fitting or sorted(set(names) - set(media))
        return dict.fromkeys(chosen, config.format), {}
    if listing.named:
        return {name: config.format or by_name[name] or _guess_named(listing, name) for name in names}, {}

    known = {
        member["name"]: member.get("format", "folder")
        for shard in previous
        for member in shard.detail.get("members", [{"name": source_of(shard), "format": shard.format}])
    }
    bare = [name for name in names if not suffix_of(name) and listing.files[name].size]
    if storage.is_local(listing.root) or not (media or any(by_name.values())):
        guesses = map_ahead(
            lambda name: known.get(name) or format_of_contents(listing.files[name].uri),
            bare,
            lambda name: not storage.is_local(listing.root),
        )
        by_name.update(zip(bare, guesses, strict=True))
        media = sorted(media + [name for name in bare if by_name[name] == "folder"])

    metadata = {}
    for name, entry in listing.nearby.items():
        describes = media and folder.is_metadata(name)
        if describes and (table := folder.read_metadata(entry.uri, entry.version, config)):
            metadata[name] = table
    tables = _without_companions({name: kind for name, kind in by_name.items() if kind and kind != "folder"}, media)
    tables = {name: kind for name, kind in tables.items() if name not in metadata}
    if config.format is None and media and not metadata:
        # Among pictures, tables are the input if they point at media. The first few speak for the rest.
        asked = list(tables)[:FEW_FILES]
        others = {name for name in asked if name not in known and not _holds_media(listing, name, tables[name], config)}
        tables = {} if len(others) == len(asked) else {name: tables[name] for name in tables if name not in others}
    if config.format is None and tables and not metadata:
        return tables, {}
    return dict.fromkeys(media, "folder"), metadata


def _guess_named(listing: Listing, name: str) -> str:
    entry = listing.files[name]
    if "." in name and kind_of_name(name):
        return "folder"
    if entry.version == MISSING:
        return "parquet"  # any reader can report that it is missing
    if kind := format_of_contents(entry.uri):
        return kind
    if suffix_of(name) in LIST_SUFFIXES:
        with reader_class("list")(entry.uri, name, {}, InputConfig(entry.uri)) as reader:
            first = next(base.intact(reader.records()), None)
        line = first.values["path"] if first else ""
        return "list" if "://" in line[:10] or ("\t" not in line and kind_of_name(line)) else "csv"
    raise ConfigError(
        f"{printable(name)} is not Parquet, tar, JSON, CSV, an image or a clip: export it as one, or set input.format."
    )


def _without_companions(tables: dict[str, str], media: list[str]) -> dict[str, str]:
    """Leave out sidecars, dataset descriptions, and the Parquet copy that img2dataset puts beside a shard."""
    stems = {posixpath.splitext(name)[0] for name in media} | set(media)
    shards = {name.rpartition(".tar")[0] for name, kind in tables.items() if kind == "webdataset"}
    shards |= {posixpath.dirname(name) for name in media if f"{posixpath.dirname(name)}_stats.json" in tables}
    tables = {
        name: kind
        for name, kind in tables.items()
        if not name.endswith("_stats.json")
        and posixpath.splitext(name)[0] not in {"json": stems, "parquet": shards}.get(kind, ())
    }
    others = {name: kind for name, kind in tables.items() if kind != "json"}
    return others or tables


def _holds_media(listing: Listing, name: str, kind: str, config: InputConfig) -> bool:
    if kind == "webdataset":
        return True
    try:
        with reader_class(kind)(listing.files[name].uri, name, {}, config) as reader:
            evidence = reader.find_evidence()
    except base.READ_FAULTS as error:
        if not base.is_damage(error):
            raise
        return False
    columns = Roles(config.media, evidence).among(tuple(evidence))
    return bool(columns.media or columns.texts)


def _choose_tiny(listing: Listing, files: Mapping[str, str], previous: Sequence[Shard]) -> set[str]:
    """A file stays bundled, or alone, as it was."""
    bundled = {member["name"] for shard in previous if shard.format == "bundle" for member in shard.detail["members"]}
    alone = {source_of(shard) for shard in previous}
    tiny = {
        name
        for name in files
        if listing.files[name].size < TINY_BYTES
        and name not in alone
        and listing.files[name].uri == storage.join(listing.root, name)
    }
    return tiny if len(tiny - bundled) > MANY_FILES else tiny & bundled


def _split_files(
    listing: Listing, files: Mapping[str, str], config: InputConfig, previous: Sequence[Shard]
) -> list[Shard]:
    earlier: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for shard in previous:
        earlier.setdefault((source_of(shard), shard.format, shard.version), []).append(shard.detail)

    def worth_opening(name: str) -> bool:
        size = listing.files[name].size
        if files[name] == "parquet":
            return size > base.SHARD_BYTES // 1024 and not storage.is_web(listing.files[name].uri)
        return size > (base.SHARD_BYTES // 64 if len(files) < FEW_FILES else base.SHARD_BYTES)

    def split(name: str) -> list[Shard]:
        entry, source = listing.files[name], printable(name)
        details = earlier.get((source, files[name], entry.version), [])
        if not details and worth_opening(name):
            try:
                with reader_class(files[name])(entry.uri, source, {}, config) as reader:
                    details = reader.split()
            except base.READ_FAULTS:  # left whole, for its scan to report
                details = []
        if len(details) < 2:
            return [Shard(source, files[name], entry.uri, entry.version, entry.size)]
        return [
            Shard(f"{source}#{piece['start']}", files[name], entry.uri, entry.version, piece["size"], piece)
            for piece in sorted(details, key=lambda piece: piece["start"])
        ]

    remote = not storage.is_local(listing.root)
    return [shard for shards in map_ahead(split, files, lambda name: remote) for shard in shards]


def _bundle(kind: str, listing: Listing, members: list[dict[str, Any]], previous: Sequence[Shard]) -> Iterator[Shard]:
    """Files stay in the bundle that they were in, and new files make new bundles."""
    left = {member["name"]: member for member in members}
    bundles = {
        shard.name: [left.pop(member["name"]) for member in shard.detail["members"] if member["name"] in left]
        for shard in sorted(previous, key=lambda shard: shard.name)
        if shard.format == kind
    }
    number = max((int(name.rpartition("-")[2]) for name in bundles), default=-1)
    current: list[dict[str, Any]] = []
    size = 0
    for member in left.values():
        if not current or len(current) >= BUNDLE_FILES or size >= base.SHARD_BYTES:
            number += 1
            current = bundles[f"{kind}-{number:06d}"] = []
            size = 0
        current.append(member)
        size += member["size"]
    for name, held in bundles.items():
        if held:
            used = {member["metadata"] for member in held if "metadata" in member}
            detail = {"members": held, "tables": {table: listing.nearby[table].version for table in sorted(used)}}
            yield Shard(name, kind, listing.root, hash_values(held), sum(each["size"] for each in held), detail)


def source_of(shard: Shard) -> str:
    """The file that a shard is, or is a piece of."""
    return shard.name.rpartition("#")[0] if "start" in shard.detail else shard.name
