"""From `input.uri` to files: one file, a folder, a glob, a brace pattern, or a file that lists files."""

import contextlib
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pipeline.config.input import InputConfig
from pipeline.errors import ConfigError, MmpipeError
from pipeline.io import storage
from pipeline.io.storage import MISSING, FileInfo
from pipeline.io.text import BLANK, open_lines, printable
from pipeline.media.containers import Opened
from pipeline.sources.base import parent
from pipeline.sources.filenames import is_media, is_visible, suffix_of
from pipeline.sources.formats import format_of_name
from pipeline.sources.listing import Listing
from pipeline.sources.patterns import Patterns, expand_braces, is_glob, lineage, split_pattern
from pipeline.sources.prefetch import THREADS, map_prefetching

LIST_SUFFIXES = ("txt", "list", "lst", "manifest")
MOST_MISSING = 1000  # named files, if they also outnumber those that were found

log = logging.getLogger(__name__)


def list_input(config: InputConfig, skip: Sequence[str], opened: Opened = ()) -> Listing:
    uri = storage.absolute(config.uri)
    root, pattern = split_pattern(uri)
    if not pattern or (storage.is_local(uri) and os.path.lexists(uri)):
        try:
            return _list_file(storage.describe(uri), config)
        except (IsADirectoryError, FileNotFoundError, NotADirectoryError):
            root, pattern = uri, ""
    too_few = None
    if pattern and not is_glob(pattern, root):
        listing = Listing(root, config.exclude)
        too_few = _add_named(listing, (storage.join(root, each) for each in expand_braces(pattern)))
        if any(entry.version != MISSING for entry in listing.files.values()):
            if too_few:
                raise too_few
            return listing
    listing = Listing(root, config.exclude, whole_folder=not pattern)
    named = set() if storage.is_web(root) else _add_walked(listing, pattern, skip, opened)
    if too_few and (not listing.files or named & listing.files.keys()):  # or else the braces name folders
        raise too_few
    _drop_outputs(listing, named)
    return listing


def _add_walked(listing: Listing, pattern: str, skip: Sequence[str], opened: Opened) -> set[str]:
    """List what the pattern matches under the root, and return the patterns that its braces make."""
    from fsspec.utils import glob_translate

    patterns = Patterns(expand_braces(pattern), glob_translate, "input.uri")
    skipped = [name for each in skip if (name := _under(listing.root, each)) is not None]
    if "" in skipped and (not pattern or patterns.matches("a.parquet")):
        raise ConfigError("The output would be read as input by the next run: give it a folder of its own.")
    depth = None if not pattern or "**" in pattern else max(each.count("/") for each in patterns.texts) + 1
    seen_a_match = False

    def wanted(name: str) -> bool:
        nonlocal seen_a_match
        if any(name == each or name.startswith(each + "/") for each in skipped) or listing.is_excluded(name):
            return False
        if not is_visible(name, opened):
            listing.hidden.add(next(path for path in lineage(name) if not is_visible(path, opened)))
            return False
        seen_a_match = seen_a_match or not depth or patterns.matches(name)
        return True

    def leads_to_a_match(name: str) -> bool:
        return depth is None or name.count("/") + 1 < depth or patterns.covers(name)

    listing.nearby = storage.walk(listing.root, wanted, depth)
    if pattern:
        listing.matches = patterns.matches
        if seen_a_match and not any(map(patterns.matches, listing.nearby)):  # it names folders
            listing.matches = patterns.covers
            if depth:
                listing.nearby |= storage.walk(listing.root, lambda name: leads_to_a_match(name) and wanted(name))
    for name, entry in listing.nearby.items():
        # A dead link that is named like a picture or a shard is reported by whoever reads it.
        is_dead = entry.version == MISSING and not os.path.exists(entry.uri)
        is_reported = is_dead and (is_media(name, opened) or format_of_name(name) or name.endswith(".txt"))
        if is_dead and leads_to_a_match(name) and not is_reported:
            raise MmpipeError(
                f"{printable(entry.uri)} cannot be listed: it is a dead link, or lies in a closed folder. "
                "Restore it, or leave it out with input.exclude."
            )
    listing.files = {name: listing.nearby[name] for name in sorted(listing.nearby) if listing.matches(name)}
    return patterns.texts


def _drop_outputs(listing: Listing, named: set[str]) -> None:
    """Leave out the outputs and shared state of other jobs, unless input.uri spells out their names."""
    states = [name for name in listing.hidden if name.endswith("/_state")]
    folders = {parent(name) for name in states if "format.json" in storage.list_names(storage.join(listing.root, name))}
    shared = {parent(name) for name in listing.nearby if name.endswith("/format.json")}
    folders |= {name for name in shared if _is_shared_state(storage.join(listing.root, name))}
    inside = tuple(f"{name}/" for name in folders if not any(f"{text}/".startswith(f"{name}/") for text in named))
    if inside:
        listing.others_output = [name for name in listing.files if name.startswith(inside)]
        listing.files = {name: entry for name, entry in listing.files.items() if not name.startswith(inside)}
        listing.nearby = {name: entry for name, entry in listing.nearby.items() if not name.startswith(inside)}


def _is_shared_state(folder: str) -> bool:
    return any(re.fullmatch(r"[0-9a-f]{32}\.json", name) for name in storage.list_names(f"{folder}/outputs"))


def _list_file(entry: FileInfo, config: InputConfig) -> Listing:
    root, _, name = _without_query(entry.uri).rpartition("/")
    listing = Listing(root or "/", config.exclude, named=True)
    listed = _read_list(entry.uri, listing.root, config) if suffix_of(name) in LIST_SUFFIXES else None
    if listed is None:
        listing.files = {} if listing.is_excluded(name) else {name: entry}
    elif too_few := _add_named(listing, (storage.absolute(uri) for line in listed for uri in expand_braces(line))):
        raise too_few
    return listing


def _read_list(uri: str, root: str, config: InputConfig) -> list[str] | None:
    """The shards that a text file lists, or None if it holds rows instead."""
    uris: list[str] = []
    with open_lines(uri, config.encoding, 1 << 16) as lines:
        for line in lines:
            name = (line or "?").strip(BLANK)
            if not name or name.startswith("#"):
                continue
            if not uris and (re.search(r'[\t"]', name) or not format_of_name(_without_query(name))):
                return None
            relative = storage.is_local(name) and not name.startswith(("/", "~", "file:"))
            uris.append(storage.join(root, name.removeprefix("./")) if relative else name)
    return uris


def look_up(uri: str) -> tuple[FileInfo, OSError | None]:
    """A file that cannot be found is still listed, so that it fails by name when it is read."""
    try:
        return storage.describe(uri), None
    except OSError as error:
        return FileInfo(uri, 0, MISSING), error


def keep_unreached(listing: Listing, versions: Mapping[str, str]) -> None:
    """A file that an outage hides keeps the version that the last run read, and so its shards and its answers."""
    kept = [name for name in listing.unreached if re.match(r"\d+-", versions.get(name, ""))]
    for name in kept:
        listing.files[name] = FileInfo(listing.files[name].uri, int(versions[name].partition("-")[0]), versions[name])
    if kept:
        log.warning(
            "%s of the input's files cannot be reached, and are taken to be unchanged. The first is %s",
            f"{len(kept):,}",
            listing.unreached[kept[0]],
        )


def _add_named(listing: Listing, uris: Iterable[str]) -> ConfigError | None:
    """Look each file up. If too many are missing, stop and return the refusal."""

    def name_each() -> Iterator[tuple[str, str]]:
        seen, taken = set[str](), set[str]()
        for uri in uris:
            if uri not in seen:
                name = _without_query(uri).removeprefix(listing.root.rstrip("/") + "/")
                name = name.partition("://")[2] or name
                name = f"{len(seen)}/{name}" if name in taken else name  # URLs may differ only in their query
                seen.add(uri)
                taken.add(name)
                if not listing.is_excluded(name):
                    yield name, uri

    listing.named = True
    missing: list[str] = []
    refusals: list[OSError] = []
    too_many = False
    looked = map_prefetching(
        lambda each: (each[0], *look_up(each[1])), name_each(), lambda each: not storage.is_local(each[1])
    )
    with contextlib.closing(looked):
        for name, entry, error in looked:
            listing.files[name] = entry
            if error:
                missing.append(name)
                if storage.is_outage(error):
                    listing.unreached[name] = error
                elif isinstance(error, storage.StorageError):
                    refusals.append(error)
            too_many = len(missing) > max(MOST_MISSING, len(listing.files) // 2)
            if too_many or len(listing.unreached) == len(listing.files) == THREADS:
                break
    if (too_many or len(missing) == len(listing.files)) and (causes := [*listing.unreached.values(), *refusals]):
        raise causes[0]
    if too_many:
        return ConfigError(
            f"Over {MOST_MISSING:,} of the files that input.uri names do not exist, starting with "
            f"{printable(missing[0])}: check the names, or use a glob."
        )
    return None


def _without_query(uri: str) -> str:
    return storage.redact(uri.partition("?")[0]) if storage.is_web(uri) else uri


def _under(root: str, uri: str) -> str | None:
    uri = storage.absolute(uri)
    if storage.is_local(uri) and storage.is_local(root):
        uri, root = os.path.realpath(uri), os.path.realpath(root)
    return uri[len(root) :].strip("/") if (uri + "/").startswith(root.rstrip("/") + "/") else None
