"""From `input.uri` to files: one file, a folder, a glob, a brace pattern, or a file that lists files."""

import fnmatch
import functools
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pipeline import storage
from pipeline.errors import ConfigError
from pipeline.media.sniff import kind_of_name
from pipeline.sources.ahead import map_ahead
from pipeline.sources.base import parent
from pipeline.sources.config import InputConfig
from pipeline.sources.formats import format_of_name, suffix_of
from pipeline.sources.text import BLANK, open_lines
from pipeline.storage import Entry

MISSING = "missing"  # the version of a file that was named but cannot be found
LIST_SUFFIXES = ("txt", "list", "lst", "manifest")

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_MAX_EXPANSION = 1_000_000


@dataclass
class Listing:
    root: str
    exclude: Sequence[str]
    files: dict[str, Entry] = field(default_factory=dict)  # by path under the root
    nearby: dict[str, Entry] = field(default_factory=dict)  # all that was seen, for sidecars
    whole_folder: bool = False
    named: bool = False  # the user gave each file's name, so none may be passed over

    def is_excluded(self, name: str) -> bool:
        """A pattern may match the path, a folder above it, or any one name in it."""
        if not self.exclude:
            return False
        parts = name.split("/")
        paths = ["/".join(parts[: at + 1]) for at in range(len(parts))]
        return any(
            candidate == pattern or fnmatch.fnmatchcase(candidate, pattern)
            for pattern in self._patterns
            for candidate in (*paths, *parts, storage.join(self.root, name))
        )

    @functools.cached_property
    def _patterns(self) -> list[str]:
        patterns = [each.removeprefix("./").rstrip("/") for text in self.exclude for each in expand_braces(text)]
        inside = [storage.absolute(pattern) for pattern in patterns if "/" in pattern]
        return [*patterns, *inside, *(pattern[3:] for pattern in patterns if pattern.startswith("**/"))]


def list_input(config: InputConfig, skip: Sequence[str]) -> Listing:
    uri = storage.absolute(config.uri)
    root, pattern = _split_pattern(uri)
    if not pattern or (storage.is_local(uri) and os.path.lexists(uri)):
        try:
            return _list_file(storage.describe(uri), config)
        except (IsADirectoryError, FileNotFoundError, NotADirectoryError):
            root, pattern = uri, ""
    listing = Listing(root, config.exclude, whole_folder=not pattern)
    patterns = list(expand_braces(pattern))
    if pattern and not any(_is_glob(each, root) for each in patterns):
        _add_named(listing, [storage.join(root, each) for each in patterns])
        if any(entry.version != MISSING for entry in listing.files.values()):
            return listing
        listing = Listing(root, config.exclude)
    if storage.is_web(root):
        return listing

    skipped = [name for each in skip if (name := _under(root, each)) is not None]
    if "" in skipped and (not pattern or any(fnmatch.fnmatch("a.parquet", each) for each in patterns)):
        raise ConfigError("The output would be read as input by the next run: give it a folder of its own.")

    def wanted(name: str) -> bool:
        return not any(name == each or name.startswith(each + "/") for each in skipped) and _is_visible(name)

    if not pattern:
        listing.nearby = storage.walk(root, wanted)
        matched = list(listing.nearby)
    else:
        depth = None if "**" in pattern else max(each.count("/") for each in patterns) + 1
        listing.nearby = storage.walk(root, wanted, depth)
        if not (matched := _match(patterns, listing.nearby)):  # it may name folders
            listing.nearby = storage.walk(root, wanted)
            matched = _match([f"{each}/**" for each in patterns], listing.nearby)
    listing.nearby = {name: entry for name, entry in listing.nearby.items() if not listing.is_excluded(name)}
    listing.files = {name: listing.nearby[name] for name in sorted(matched) if name in listing.nearby}
    return listing


def expand_braces(pattern: str) -> Iterator[str]:
    """`{000..002}` and `{a,b}`, as a shell expands them."""
    patterns = [pattern]
    while any(_BRACES.search(each) for each in patterns):
        expanded: list[str] = []
        for each in patterns:
            if (match := _BRACES.search(each)) is None:
                expanded.append(each)
                continue
            first, last, listed = match.groups()
            step = 1 if listed or int(first) <= int(last) else -1
            choices = listed.split(",") if listed else range(int(first), int(last) + step, step)
            if choices[_MAX_EXPANSION - len(expanded) :]:
                raise ConfigError(f"The braces in {storage.redact(pattern)} make over a million names.")
            width = 0 if listed else max(len(end) if end.startswith("0") else 0 for end in (first, last))
            expanded += [each[: match.start()] + str(item).zfill(width) + each[match.end() :] for item in choices]
        patterns = expanded
    return iter(dict.fromkeys(patterns))


def _list_file(entry: Entry, config: InputConfig) -> Listing:
    root, _, name = _without_query(entry.uri).rpartition("/")
    listing = Listing(root or "/", config.exclude, named=True)
    listed = _read_list(entry.uri, listing.root, config) if suffix_of(name) in LIST_SUFFIXES else None
    if listed is not None:
        _add_named(listing, listed)
    elif not listing.is_excluded(name):
        listing.files[name] = entry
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
            name = storage.join(root, name.removeprefix("./")) if relative else name
            uris += map(storage.absolute, expand_braces(name))
    return uris


def _add_named(listing: Listing, uris: list[str]) -> None:
    def look(uri: str) -> Entry:
        try:
            return storage.describe(uri)
        except OSError:
            return Entry(uri, 0, MISSING)

    listing.named = True
    names: dict[str, str] = {}
    for at, uri in enumerate(dict.fromkeys(uris)):
        address = _without_query(uri)
        name = address.removeprefix(listing.root.rstrip("/") + "/")
        name = name.partition("://")[2] or name
        names[f"{at}/{name}" if name in names else name] = uri  # URLs may differ only in their query
    names = {name: uri for name, uri in names.items() if not listing.is_excluded(name)}
    entries = map_ahead(look, names.values(), lambda uri: not storage.is_local(uri))
    listing.files = dict(zip(names, entries, strict=True))


def _without_query(uri: str) -> str:
    return storage.redact(uri.partition("?")[0]) if storage.is_web(uri) else uri


def _is_glob(text: str, root: str) -> bool:
    return not storage.is_web(root) and bool(re.search(r"[*?\[]", text))


def _split_pattern(uri: str) -> tuple[str, str]:
    """The folder before the first pattern, and the rest."""
    parts = uri.split("/")
    for at in range(1 if storage.is_local(uri) else 3, len(parts)):
        literal = storage.is_local(uri) and os.path.lexists("/".join(parts[: at + 1]))
        if not literal and (_is_glob(parts[at], uri) or "{" in parts[at]):
            return "/".join(parts[:at]) or "/", "/".join(parts[at:])
    return parent(uri), ""


def _match(patterns: list[str], names: dict[str, Entry]) -> list[str]:
    from fsspec.utils import glob_translate

    try:
        matcher = re.compile("|".join(map(glob_translate, patterns)))
    except (ValueError, re.error) as error:
        raise ConfigError(f"input.uri is not a valid pattern ({error}).") from None
    return [name for name in names if matcher.match(name) or name in patterns]


def _under(root: str, uri: str) -> str | None:
    uri = storage.absolute(uri)
    if storage.is_local(uri) and storage.is_local(root):
        uri, root = os.path.realpath(uri), os.path.realpath(root)
    return uri[len(root) :].strip("/") if (uri + "/").startswith(root.rstrip("/") + "/") else None


def _is_visible(name: str) -> bool:
    """Cameras name photos `_DSC0001.jpg`, and a partition's name may start with an underscore too."""
    *folders, last = name.split("/")
    if any(part[:1] == "." or (part[:1] == "_" and "=" not in part) for part in folders) or last[:1] == ".":
        return False
    beside_media = posixpath.splitext(last)[1] in (".txt", ".caption")
    return last[:1] != "_" or "=" in last or beside_media or kind_of_name(last) is not None
