"""Find an input's files and make shards of them, by splitting the huge and bundling the tiny."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pipeline.config.input import InputConfig
from pipeline.config.media import MediaConfig
from pipeline.errors import ConfigError, MmpipeError
from pipeline.io import storage
from pipeline.io.keys import hash_values
from pipeline.io.text import printable
from pipeline.media.containers import Opened, container_of_name, opened_by
from pipeline.records import Shard
from pipeline.sources import base
from pipeline.sources.cuts import Cutter
from pipeline.sources.discovery.choice import Chooser
from pipeline.sources.discovery.files import keep_unreached, list_input
from pipeline.sources.discovery.lakes import keep_live_files
from pipeline.sources.discovery.pieces import cut_long_files
from pipeline.sources.filenames import count_suffixes, how_to_read, unread_media
from pipeline.sources.formats import folder, reader_class
from pipeline.sources.listing import Listing
from pipeline.sources.prefetch import map_prefetching

BUNDLE_FILES = 1000
CONTAINER_WEIGHT = 20  # a document or a video takes the room of this many pictures in a bundle
MANY_FILES = 200  # above this, tiny tables are bundled
TINY_BYTES = 256 << 10
FEW_FILES = 16  # below this, text files are split by rows too, which means reading them here


def discover(
    config: InputConfig,
    previous: Sequence[Shard] = (),
    skip: Sequence[str] = (),
    skipped: Counter[str] | None = None,
    media: MediaConfig | None = None,
) -> list[Shard]:
    """The input's shards in order. `previous` is the last run's, and `skip` names folders to leave out.

    `skipped` counts the files that are in no shard, by suffix. `media` says whether videos are input.
    """
    media = media or MediaConfig()
    opened = opened_by(config, media)
    shown = printable(storage.redact(config.uri))
    storage.set_http_timeout(config.http_timeout)
    read = [
        member
        for shard in previous
        for member in shard.detail.get(
            "members", [{"name": source_of(shard), "format": shard.format, "version": shard.version}]
        )
    ]
    known = {member["name"]: member.get("format", "folder") for member in read}
    try:
        listing = list_input(config, skip, opened)
        if listing.unreached:
            keep_unreached(listing, {member["name"]: member["version"] for member in read})
        details = keep_live_files(listing, config)
        choice = Chooser(listing, config, known, details, opened).choose()
    except base.READ_FAULTS as error:
        kind = MmpipeError if storage.is_outage(error) else ConfigError
        raise kind(f"The input {shown} cannot be read ({str(error).rstrip('.')}).") from None
    if not details and all(listing.files[name].version == storage.MISSING for name in choice.formats):
        raise ConfigError(f"The input {shown} {_why_empty(listing, bool(choice.formats))}.")

    loose = [name for name, kind in choice.formats.items() if kind == "folder"]
    files = {name: kind for name, kind in choice.formats.items() if kind != "folder"}
    plain = [name for name in files if files[name] not in ("zip", "lance") and "changes" not in details.get(name, ())]
    tiny = _choose_tiny(listing, plain, previous)
    alone = {name: files[name] for name in files if name not in tiny}
    shards = _split_files(listing, alone, details, config, previous, opened)
    if tiny:
        members = [
            {"name": name, "size": entry.size, "version": entry.version, "format": files[name]}
            for name, entry in listing.files.items()
            if name in tiny
        ]
        for shard in _bundle("bundle", listing, members, previous):
            shards.append(replace(shard, detail=shard.detail | details.get(shard.detail["members"][0]["name"], {})))
    pictures = folder.list_members(listing, loose, choice.metadata) if loose else []
    cut = cut_long_files(listing, pictures, Cutter.of(config, media), previous)
    shards += _bundle("folder", listing, [each for each in pictures if each["name"] not in cut], previous, opened)
    shards += [piece for pieces in cut.values() for piece in pieces]
    if skipped is not None:
        used = {*files, *choice.metadata, *choice.pointed_at}
        used.update(name for member in pictures for name in folder.files_of(member))
        skipped.update(count_suffixes([*(listing.files.keys() - used), *listing.others_output]))
    return shards


def _why_empty(listing: Listing, any_chosen: bool) -> str:
    if listing.others_output and not any_chosen:
        example = printable(listing.others_output[0])
        return f"holds only the output of other jobs, such as {example}: to read an output, name its folder"
    if not any_chosen and (name := next(filter(how_to_read, listing.files), None)):
        return f"has nothing to read: {unread_media(name)}"
    if listing.files and not any_chosen:
        return (
            "has no Parquet, Arrow, tar, zip, JSON, CSV, image or audio file "
            f"(it has {printable(next(iter(listing.files)))}): set input.format if it is one of those"
        )
    return f"matches no file{' that input.exclude leaves in' if listing.exclude else ''}: check input.uri"


def _choose_tiny(listing: Listing, files: Sequence[str], previous: Sequence[Shard]) -> set[str]:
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
    listing: Listing,
    files: Mapping[str, str],
    details: Mapping[str, dict[str, Any]],
    config: InputConfig,
    previous: Sequence[Shard],
    opened: Opened,
) -> list[Shard]:
    earlier: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for shard in previous:
        earlier.setdefault((source_of(shard), shard.format, shard.version), []).append(shard.detail)

    def worth_opening(name: str) -> bool:
        size = listing.files[name].size
        if files[name] in ("parquet", "lance"):
            return size > base.SHARD_BYTES // 1024 and not storage.is_web(listing.files[name].uri)
        return size > (base.SHARD_BYTES // 64 if len(files) < FEW_FILES else base.SHARD_BYTES)

    def split(name: str) -> list[Shard]:
        entry, detail = listing.files[name], details.get(name, {})
        whole = Shard(printable(name), files[name], entry.uri, entry.version, entry.size, detail)
        pieces = earlier.get((whole.name, whole.format, whole.version), [])
        if not pieces and worth_opening(name):
            try:
                with reader_class(whole.format)(whole.uri, whole.name, detail, config, opened) as reader:
                    pieces = reader.split()
            except base.READ_FAULTS:  # left whole, for its scan to report
                pieces = []
        if len(pieces) < 2:
            return [whole]
        return [
            replace(whole, name=f"{whole.name}#{piece['start']}", size=piece["size"], detail=piece | detail)
            for piece in sorted(pieces, key=lambda piece: piece["start"])
        ]

    remote = not storage.is_local(listing.root)
    return [shard for shards in map_prefetching(split, files, lambda name: remote) for shard in shards]


def _bundle(
    kind: str, listing: Listing, members: list[dict[str, Any]], previous: Sequence[Shard], opened: Opened = ()
) -> Iterator[Shard]:
    """Files stay in the bundle that they were in, and new files make new bundles."""
    left = {member["name"]: member for member in members}
    bundles = {
        shard.name: [left.pop(member["name"]) for member in shard.detail["members"] if member["name"] in left]
        for shard in sorted(previous, key=lambda shard: shard.name)
        if shard.format == kind and "cut" not in shard.detail
    }
    number = max((int(name.rpartition("-")[2]) for name in bundles), default=-1)
    current: list[dict[str, Any]] = []
    size = count = 0
    for member in left.values():
        if not current or count >= BUNDLE_FILES or size >= base.SHARD_BYTES:
            number += 1
            current = bundles[f"{kind}-{number:06d}"] = []
            size = count = 0
        current.append(member)
        count += CONTAINER_WEIGHT if opened and container_of_name(member["name"], opened) else 1
        size += member["size"]
    for name, held in bundles.items():
        if held:
            used = {member["metadata"] for member in held if "metadata" in member}
            detail = {"members": held, "tables": {table: listing.nearby[table].version for table in sorted(used)}}
            yield Shard(name, kind, listing.root, hash_values(held), sum(each["size"] for each in held), detail)


def source_of(shard: Shard) -> str:
    """The file that a shard is, or is a piece of."""
    return shard.name.rpartition("#")[0] if "start" in shard.detail else shard.name


def origins(shards: Iterable[Shard]) -> Callable[[Shard], str]:
    """Like `source_of`, but one name for each lake table among these shards, whose rows move between its files."""
    lakes = sorted({shard.detail["lake"] for shard in shards if "lake" in shard.detail}, reverse=True)

    def origin_of(shard: Shard) -> str:
        path = shard.detail["members"][0]["name"] if shard.format == "bundle" else shard.name
        return next((lake or "the table" for lake in lakes if path.startswith(lake)), source_of(shard))

    return origin_of
