"""Folders of images or clips, with a metadata file or sidecars. A shard is a bundle of files."""

import posixpath
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

from pipeline.config.names import find_column
from pipeline.errors import RowError
from pipeline.io import storage
from pipeline.io.keys import hash_bytes
from pipeline.io.text import printable
from pipeline.media.containers import container_of_name
from pipeline.media.sniff import kind_of_name
from pipeline.sources.base import Blob, Reader, Record, read_partitions
from pipeline.sources.filenames import composed, unread_media
from pipeline.sources.formats.metadata import Metadata, further_files, is_media_column, named_file, read_metadata
from pipeline.sources.formats.sidecars import add_columns, add_sidecar
from pipeline.sources.listing import Listing
from pipeline.sources.prefetch import map_prefetching

SIDECAR_SUFFIXES = ("txt", "caption", "json")
_ROW_BITS = 24  # a place is the member's index, then its row in the metadata

# A file's `name`, `size` and `version`, and where it has them: `sidecars` (sizes by name), the `metadata` that
# describes it, the `spellings` of its name there, and the `others` that those rows name (name and size, by cell).
Member = dict[str, Any]


class FolderReader(Reader):
    @property
    def folder(self) -> str:
        return self.uri

    @property
    def members(self) -> Sequence[Member]:
        return self.detail["members"]

    def metadata(self, table: str) -> Metadata | None:
        return read_metadata(storage.join(self.uri, table), self.detail["tables"][table], self.config)

    def source_of(self, name: str) -> str:
        return printable(name)

    def blob(self, name: str, size: int) -> Blob:
        uri = storage.join(self.uri, name)
        return Blob(
            printable(name), size, lambda: storage.read_head(uri, size + 1, size), not storage.is_local(uri), uri
        )

    def find_evidence(self) -> dict[str, str]:
        return {}

    def records(self, places: Sequence[int] | None = None) -> Generator[Record, None, None]:
        members = self.members
        wanted = None if places is None else set(places)
        indices = range(len(members)) if wanted is None else sorted({place >> _ROW_BITS for place in wanted})
        remote = not storage.is_local(self.uri)
        present = (index for index in indices if index < len(members))
        for records in map_prefetching(self._read_member, present, lambda at: remote and "sidecars" in members[at]):
            yield from (record for record in records if wanted is None or record.place in wanted)

    def _read_member(self, index: int) -> list[Record]:
        member = self.members[index]
        name = member["name"]
        source = self.source_of(name)
        first = index << _ROW_BITS
        described: list[Record] = []
        if table := member.get("metadata"):
            metadata = self.metadata(table)
            assert metadata is not None
            self.types.update(metadata.types)
            folder = posixpath.dirname(table)
            if "strays" in member:
                strays = (metadata.rows[row] for row in member["strays"] if row < len(metadata.rows))
                return [_stray(source, first + at, folder, row) for at, row in enumerate(strays)]
            spellings = member.get("spellings", [name[len(folder) :].lstrip("/")])
            described = [row for spelling in spellings for row in metadata.by_file.get(spelling, ())]

        records = []
        for row, extra in enumerate([record.values for record in described] or [{}]):
            values = dict(extra)
            if find_column("file_name", values) is None:
                values = {"file_name": printable(name)} | values
            error = unread_media(name, self.opened)
            try:
                for sidecar, size in member.get("sidecars", {}).items():
                    add_sidecar(values, "caption", self.blob(sidecar, size), self.config)
            except RowError as failure:
                error = failure
            except OSError as failure:
                if storage.is_outage(failure):
                    raise
                error = RowError("unreadable", f"{sidecar} cannot be read ({failure.strerror or failure})")
            add_columns(values, read_partitions(source), "folder")
            records.append(Record(source, row, first + row, values, "", error, self._blobs(member, extra)))
        return records

    def _blobs(self, member: Member, described: Mapping[str, Any]) -> dict[str, Blob | str]:
        name = member["name"]
        format = container_of_name(name, self.opened)
        kind = kind_of_name(name) or (format.kind if format else "image")
        blobs: dict[str, Blob | str] = {kind: self.blob(name, member["size"])}
        if "others" in member and self.config.media is None:
            for column, path in further_files(described):
                if other := member["others"].get(f"{column} {path}"):
                    found = other[0] if other[1] is None else self.blob(*other)  # a path is looked for again
                    blobs[f"{column}_{len(blobs)}" if column in blobs else column] = found
        return blobs


def _stray(source: str, place: int, folder: str, row: Record) -> Record:
    """A metadata row whose file is not in the folder: it may be a URL, and is otherwise an error."""
    target = named_file(row.values)
    error = row.error or (None if target else RowError("bad_row", "it names no file"))
    path = target if "://" in target else posixpath.join(folder, target)
    return Record(source, row.row, place, row.values, row.label, error, {"image": path})


def list_members(listing: Listing, names: Sequence[str], tables: Mapping[str, Metadata]) -> list[Member]:
    """A member's version covers all that its rows are made of, and nothing else."""
    described, strays = _match_rows(listing, tables)
    present = {name.rpartition(".")[2] for name in listing.nearby}
    suffixes = [each for suffix in SIDECAR_SUFFIXES for each in (suffix, suffix.upper()) if each in present]
    members = {}
    for name in dict.fromkeys([*names, *described]):
        entry = listing.files[name]
        member = members[name] = Member(name=name, size=entry.size, version=entry.version)
        stems = (posixpath.splitext(name)[0], name)
        for path in (listing.find(f"{stem}.{suffix}") for suffix in suffixes for stem in stems):
            if path and path not in tables:
                member.setdefault("sidecars", {})[path] = listing.nearby[path].size
                member["version"] += f" {listing.nearby[path].version}"
        if name in described:
            _describe(member, listing, tables, described)
    for name in [name for member in members.values() for name, _ in member.get("others", {}).values()]:
        if name not in described:
            members.pop(name, None)

    # A clip or a document that shares a picture's name came with it, so it is an error row beside the picture's.
    unread = [name for name in listing.files if name not in members and unread_media(name)]
    shared = {composed(stem) for name in members for stem in (name, posixpath.splitext(name)[0])} if unread else set()
    beside = [name for name in unread if composed(posixpath.splitext(name)[0]) in shared]
    return [*members.values(), *(Member(name=name, size=0, version="") for name in beside), *strays]


def files_of(member: Member) -> Iterator[str]:
    """The files that its rows are made of."""
    yield from (member["name"], *member.get("sidecars", ()), *(name for name, _ in member.get("others", {}).values()))


def _match_rows(
    listing: Listing, tables: Mapping[str, Metadata]
) -> tuple[dict[str, tuple[str, list[str]]], list[Member]]:
    """For each file, the nearest table that names it and how; and a member for each table's rows that find none."""
    described: dict[str, tuple[str, list[str]]] = {}
    strays = []
    for table, metadata in sorted(tables.items(), key=lambda item: item[0].count("/")):
        lost: list[Record] = []
        for target, rows in metadata.by_file.items():
            path = posixpath.join(posixpath.dirname(table), target)
            if (name := listing.find(path)) and name in listing.files:
                earlier, spellings = described.get(name, (table, []))
                described[name] = (table, [*spellings, target] if earlier == table else [target])
            elif listing.whole_folder and not listing.is_excluded(path):
                lost += rows
        if lost:
            numbers = sorted(record.row for record in lost)
            version = listing.nearby[table].version
            strays.append({"name": table, "size": 0, "version": version, "metadata": table, "strays": numbers})
    return described, strays


def _describe(
    member: Member, listing: Listing, tables: Mapping[str, Metadata], described: Mapping[str, tuple[str, list[str]]]
) -> None:
    table, spellings = described[member["name"]]
    folder = posixpath.dirname(table)
    rows = [row.values for spelling in spellings for row in tables[table].by_file[spelling]]
    member["metadata"] = table
    member["version"] += " " + hash_bytes(ascii(rows).encode())
    if [posixpath.join(folder, spelling) for spelling in spellings] != [member["name"]]:
        member["spellings"] = spellings
    for column, path in (each for values in rows for each in further_files(values)):
        name = listing.find(posixpath.normpath(posixpath.join(folder, path)))
        # A column such as `duplicate_of` points at another row, and is no part of this one.
        if name and name != member["name"] and (name not in described or is_media_column(column)):
            member.setdefault("others", {})[f"{column} {path}"] = [name, listing.nearby[name].size]
            member["version"] += f" {listing.nearby[name].version}"
        elif not name and is_media_column(column):
            member.setdefault("others", {})[f"{column} {path}"] = [posixpath.join(folder, path), None]
