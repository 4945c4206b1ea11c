"""Which of the listed files are the input, and in which formats."""

import contextlib
import functools
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.config.input import InputConfig
from pipeline.errors import ConfigError, RowError
from pipeline.io import storage
from pipeline.io.text import printable
from pipeline.media.containers import Opened
from pipeline.sources import base
from pipeline.sources.base import Reader
from pipeline.sources.discovery.files import LIST_SUFFIXES
from pipeline.sources.filenames import composed, how_to_read, is_media, suffix_of, unread_media
from pipeline.sources.formats import LAKES, format_of_contents, format_of_name, reader_class
from pipeline.sources.formats.metadata import Metadata, is_metadata, read_metadata
from pipeline.sources.listing import Listing
from pipeline.sources.prefetch import map_prefetching
from pipeline.sources.roles import EMBEDDED, Roles

_ASKED = 16  # the first few tables speak for the rest
_SMALL_BYTES = 4 << 20  # tables among pictures that are no larger than this, all told, are read here
_ABOUT_ARROW = re.compile(r"(^|/)(state\.json|dataset_(info|dict)\.json|cache-\w+\.arrow)$")


@dataclass
class Choice:
    formats: dict[str, str]  # by file
    metadata: dict[str, Metadata] = field(default_factory=dict)  # the tables that describe a folder's pictures
    pointed_at: Collection[str] = ()  # pictures that the chosen tables name


@dataclass(frozen=True)
class _Head:
    """What a table's first rows show."""

    columns: frozenset[str] = frozenset()
    media: frozenset[str] = frozenset()
    texts: frozenset[str] = frozenset()
    embeds: bool = False


@dataclass
class Chooser:
    listing: Listing
    config: InputConfig
    known: Mapping[str, str]  # the files that the last run read, with their formats
    details: Mapping[str, Mapping[str, Any]]  # for the files that belong to a lake table
    opened: Opened = ()

    def __post_init__(self) -> None:
        self._head = functools.cache(self._read_head)

    def choose(self) -> Choice:
        listing, wanted = self.listing, self.config.format
        kinds = {name: format_of_name(name) for name in listing.files}
        kinds |= {name: "lance" if "fragment" in detail else "parquet" for name, detail in self.details.items()}
        media = [name for name in kinds if is_media(name, self.opened)]
        if wanted in LAKES:
            return Choice({name: kind for name, kind in kinds.items() if kind and name in self.details})
        if wanted not in (None, "folder"):
            same = reader_class(wanted)
            fitting = [name for name, kind in kinds.items() if kind and reader_class(kind) is same]
            chosen = list(kinds) if listing.named else fitting or sorted(set(kinds) - set(media))
            return Choice(dict.fromkeys(chosen, wanted))
        if listing.named:
            return Choice({name: wanted or kinds[name] or self._guess_named(name) for name in kinds})

        if storage.is_local(listing.root) or not (media or any(kinds.values())):
            bare = [name for name in kinds if not suffix_of(name) and listing.files[name].size]
            guesses = map_prefetching(
                lambda name: self.known.get(name) or format_of_contents(listing.files[name].uri, self.opened),
                bare,
                lambda name: not storage.is_local(listing.root),
            )
            kinds.update(zip(bare, guesses, strict=True))
            media = sorted(media + [name for name in bare if kinds[name] == "folder"])

        pictures = Choice(dict.fromkeys(media, "folder"), self._read_metadata() if media else {})
        if wanted or pictures.metadata:
            return pictures
        zips = {name: kind for name, kind in kinds.items() if kind == "zip"}
        if zips and (not media or self._was_read(zips)):
            pictures = Choice(dict(zips))
        tables = {name: kind for name, kind in kinds.items() if kind and kind not in ("folder", "zip")}
        tables = self._one_dataset(_without_companions(tables, media))
        return self._tables_or_pictures(tables, pictures) if pictures.formats else Choice(tables)

    def _was_read(self, names: Collection[str]) -> bool:
        return any(name in self.known for name in names)

    def _read_metadata(self) -> dict[str, Metadata]:
        named = ((name, entry) for name, entry in self.listing.nearby.items() if is_metadata(name))
        return {name: table for name, entry in named if (table := read_metadata(entry.uri, entry.version, self.config))}

    def _one_dataset(self, tables: dict[str, str]) -> dict[str, str]:
        """Beside other tables, Arrow files are usually a cache of them, and JSON files a note about them."""
        arrow = {name for name, kind in tables.items() if kind == "arrow"}
        loose = [name for name, kind in tables.items() if kind == "json"]
        others = [name for name, kind in tables.items() if kind not in ("json", "arrow")]
        if not others or self._was_read(arrow):
            others += sorted(arrow)
        if not others:
            return tables
        stems = {posixpath.splitext(name)[0] for name in others}
        loose = [name for name in loose if posixpath.splitext(name)[0] not in stems]

        def is_alike(name: str) -> bool:
            own, other = self._head(name, "json"), self._head(others[0], tables[others[0]])
            return bool(own.media & other.media or own.texts & other.texts or own.columns == other.columns != set())

        kept = {*others, *self._those_that(is_alike, loose)}
        return {name: kind for name, kind in tables.items() if name in kept}

    def _those_that(self, holds: Callable[[str], bool], names: list[str]) -> list[str]:
        """The files that were read last time, or that pass the test."""
        failed = {name for name in names[:_ASKED] if name not in self.known and not holds(name)}
        if len(failed) == len(names[:_ASKED]):
            return [name for name in names if name in self.known]
        return [name for name in names if name not in failed]

    def _tables_or_pictures(self, tables: dict[str, str], pictures: Choice) -> Choice:
        """A new file never replaces what the last run read, and a few rows never replace many pictures."""
        if self._was_read(pictures.formats) and not self._was_read(tables):
            return pictures

        def asks(name: str) -> bool:
            head = self._head(name, tables[name])
            return bool(head.embeds or head.media or head.texts)

        tables = {name: tables[name] for name in self._those_that(asks, list(tables))}
        if not tables:
            return pictures
        heads = [self._head(name, tables[name]) for name in list(tables)[:_ASKED]]
        if any(head.embeds for head in heads) or "zip" in pictures.formats.values():
            return Choice(tables)
        if sum(self.listing.files[name].size for name in tables) > _SMALL_BYTES:
            return Choice(tables, pointed_at=pictures.formats)
        rows, named = self._pictures_named(tables, pictures.formats)
        are_questions = named and any(head.texts for head in heads)
        if self._was_read(tables) or are_questions or rows > len(pictures.formats) - len(named):
            return Choice(tables, pointed_at=named)
        return pictures

    def _pictures_named(self, tables: dict[str, str], pictures: Collection[str]) -> tuple[int, list[str]]:
        """The tables' rows, and the pictures whose path ends like a cell or the other way round."""
        rows, cells = 0, set[str]()
        for name, kind in tables.items():
            with contextlib.suppress(*base.READ_FAULTS), self._open(name, kind) as reader:
                for record in base.intact(reader.records()):
                    rows += 1
                    with contextlib.suppress(RowError):
                        cells.update(_paths_in(dict(record.values)))
        cells |= {cell.removeprefix(self.listing.root + "/") for cell in cells}

        def is_named(path: str) -> bool:
            parts = composed(path).split("/")
            return any("/".join(parts[at:]) in cells for at in range(len(parts)))

        named = list(filter(is_named, pictures))
        return rows, named or [name for name in pictures if is_named(posixpath.splitext(name)[0])]

    def _open(self, name: str, kind: str) -> Reader:
        return reader_class(kind)(
            self.listing.files[name].uri, name, self.details.get(name, {}), self.config, self.opened
        )

    def _read_head(self, name: str, kind: str) -> _Head:
        if kind == "webdataset":
            return _Head(embeds=True)
        try:
            with self._open(name, kind) as reader:
                evidence = reader.find_evidence()
        except ConfigError:  # it cannot be read as rows without a setting
            return _Head()
        except base.READ_FAULTS as error:
            if not base.is_damage(error) and name not in self.known:
                raise
            return _Head()
        columns = Roles(self.config.media, evidence).among(tuple(evidence))
        embeds = EMBEDDED in evidence.values()
        return _Head(frozenset(evidence), frozenset(columns.media), frozenset(columns.texts), embeds)

    def _guess_named(self, name: str) -> str:
        entry = self.listing.files[name]
        if is_media(name, self.opened):
            return "folder"
        if name in self.listing.unreached:
            if entry.version == storage.MISSING:
                raise self.listing.unreached[name]
            return self.known[name]
        if entry.version == storage.MISSING:
            return "parquet"  # any reader can report that it is missing
        if kind := format_of_contents(entry.uri, self.opened):
            return kind
        if suffix_of(name) in LIST_SUFFIXES:
            with self._open(name, "list") as reader:
                first = next(base.intact(reader.records()), None)
            line = first.values["path"] if first else ""
            return "list" if "://" in line[:10] or ("\t" not in line and is_media(line, self.opened)) else "csv"
        if how_to_read(name):
            raise ConfigError(f"{unread_media(name)}.")
        raise ConfigError(
            f"{printable(name)} is not Parquet, Arrow, tar, zip, JSON, CSV, an image or a clip: "
            "export it as one, or set input.format."
        )


def _without_companions(tables: dict[str, str], media: list[str]) -> dict[str, str]:
    """Leave out sidecars, and what img2dataset and `datasets` write beside their shards."""
    stems = {composed(stem) for name in media for stem in (name, posixpath.splitext(name)[0])} if tables else set()
    shards = {name.rpartition(".tar")[0] for name, kind in tables.items() if kind == "webdataset"}
    shards |= {posixpath.dirname(name) for name in media if f"{posixpath.dirname(name)}_stats.json" in tables}
    has_arrow = "arrow" in tables.values()
    return {
        name: kind
        for name, kind in tables.items()
        if not (name.endswith("_stats.json") or (has_arrow and _ABOUT_ARROW.search(name)))
        and composed(posixpath.splitext(name)[0]) not in {"json": stems, "parquet": shards}.get(kind, ())
    }


def _paths_in(value: Any) -> Iterator[str]:
    """The text in a row that could be a path, alone or between tags."""
    if isinstance(value, str):
        for part in re.split("[<>]", composed(value).replace("\\", "/")):
            yield re.sub(r"^(\.\.?/)+", "", part.strip())
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(item)
