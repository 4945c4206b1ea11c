"""Folders of images or clips, with a metadata file or sidecars. A shard is a bundle of files."""

import functools
import posixpath
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from pipeline import storage
from pipeline.errors import RowError
from pipeline.keys import hash_bytes
from pipeline.media.sniff import kind_of_name
from pipeline.sources.ahead import map_ahead
from pipeline.sources.base import READ_FAULTS, Blob, Damage, Reader, Record, is_damage, read_partitions
from pipeline.sources.config import InputConfig
from pipeline.sources.formats import format_of_name, reader_class
from pipeline.sources.listing import Listing
from pipeline.sources.names import find_column
from pipeline.sources.sidecars import add_columns, add_sidecar
from pipeline.sources.text import printable

SIDECAR_SUFFIXES = ("txt", "caption", "json")
_FILE_COLUMNS = ("file_name", "image", "image_path", "file_path", "path", "file", "audio", "name")
_ROW_BITS = 24  # a place is the member's index, then its row in the metadata


@dataclass(frozen=True)
class Metadata:
    rows: list[Record]
    by_file: dict[str, list[Record]]  # by path from the metadata's folder; rows that name no file are under ""
    types: dict[str, pa.DataType]


class FolderReader(Reader):
    """Each of `detail["members"]` is a file's name, size and version, and any sidecars and metadata."""

    @property
    def folder(self) -> str:
        return self.uri

    def find_evidence(self) -> dict[str, str]:
        return {}

    def records(self, places: Sequence[int] | None = None) -> Generator[Record, None, None]:
        members = self.detail["members"]
        wanted = None if places is None else set(places)
        indices = range(len(members)) if wanted is None else sorted({place >> _ROW_BITS for place in wanted})
        remote = not storage.is_local(self.uri)
        present = (index for index in indices if index < len(members))
        for records in map_ahead(self._read_member, present, lambda at: remote and "sidecars" in members[at]):
            yield from (record for record in records if wanted is None or record.place in wanted)

    def _read_member(self, index: int) -> list[Record]:
        member = self.detail["members"][index]
        name = member["name"]
        source = printable(name)
        first = index << _ROW_BITS
        described: list[Record] = []
        if table := member.get("metadata"):
            metadata = read_metadata(storage.join(self.uri, table), self.detail["tables"][table], self.config)
            assert metadata is not None
            self.types.update(metadata.types)
            folder = posixpath.dirname(table)
            if "strays" in member:
                strays = (metadata.rows[row] for row in member["strays"] if row < len(metadata.rows))
                return [_stray(source, first + at, folder, row) for at, row in enumerate(strays)]
            described = metadata.by_file.get(name[len(folder) :].lstrip("/"), [])

        blobs: dict[str, Blob] = {kind_of_name(name) or "image": self._blob(name, member["size"])}
        records = []
        for row, extra in enumerate([record.values for record in described] or [{}]):
            values = dict(extra)
            if find_column("file_name", values) is None:
                values = {"file_name": source} | values
            error = None
            try:
                for sidecar, size in member.get("sidecars", {}).items():
                    add_sidecar(values, "caption", self._blob(sidecar, size), self.config)
            except RowError as failure:
                error = failure
            except OSError as failure:
                if getattr(failure, "passing", False):
                    raise
                error = RowError("unreadable", f"{sidecar} cannot be read ({failure.strerror or failure})")
            add_columns(values, read_partitions(source), "folder")
            records.append(Record(source, row, first + row, values, "", error, blobs))
        return records

    def _blob(self, name: str, size: int) -> Blob:
        uri = storage.join(self.uri, name)
        return Blob(printable(name), size, lambda: storage.read_head(uri, size + 1), not storage.is_local(uri))


def _stray(source: str, place: int, folder: str, row: Record) -> Record:
    """A metadata row whose file is not in the folder: it may be a URL, and is otherwise an error."""
    target = _named_file(row.values)
    error = row.error or (None if target else RowError("bad_row", "it names no file"))
    path = target if "://" in target else posixpath.join(folder, target)
    return Record(source, row.row, place, row.values, row.label, error, {"image": path})


def is_metadata(name: str) -> bool:
    return posixpath.basename(name).lower().startswith("metadata.") and format_of_name(name) is not None


@functools.lru_cache(maxsize=4)
def read_metadata(uri: str, version: str, config: InputConfig) -> Metadata | None:
    """None if the table does not name one file a row. Bundles that share it read it once in a process."""
    name = posixpath.basename(uri)
    try:
        with reader_class(format_of_name(name) or "jsonl")(uri, name, {}, config) as reader:
            rows = [
                Record(name, record.row, record.row, dict(record.values), record.label, record.error)
                for record in reader.records()
            ]
            declared = reader.empty_columns()
    except READ_FAULTS as error:
        if not is_damage(error):
            raise
        raise Damage(f"{name} is unreadable: {error}") from None
    by_file: dict[str, list[Record]] = {}
    for record in rows:
        target = _named_file(record.values)
        by_file.setdefault(target and posixpath.normpath(target.replace("\\", "/")), []).append(record)
    if not any(by_file):
        return None
    return Metadata(
        rows, by_file, {field.name: field.type for field in declared.schema} if declared is not None else {}
    )


def _named_file(values: Mapping[str, Any]) -> str:
    cells = (values[column] for name in _FILE_COLUMNS if (column := find_column(name, values)))
    return next((cell.strip() for cell in cells if isinstance(cell, str) and len(cell) < 4096), "")


def list_members(listing: Listing, names: Sequence[str], tables: Mapping[str, Metadata]) -> Iterator[dict[str, Any]]:
    """A member's version covers all that its rows are made of, and nothing else."""
    described: dict[str, tuple[str, list[Record]]] = {}
    strays = []
    for table, metadata in sorted(tables.items(), key=lambda item: item[0].count("/")):
        lost: list[Record] = []
        for target, rows in metadata.by_file.items():
            path = posixpath.join(posixpath.dirname(table), target)
            if path in listing.files:
                described[path] = (table, rows)
            elif listing.whole_folder and not listing.is_excluded(path):
                lost += rows
        if lost:
            numbers = sorted(record.row for record in lost)
            version = listing.nearby[table].version
            strays.append({"name": table, "size": 0, "version": version, "metadata": table, "strays": numbers})

    for name in dict.fromkeys([*names, *described]):
        entry = listing.files[name]
        member: dict[str, Any] = {"name": name, "size": entry.size, "version": entry.version}
        stems = (posixpath.splitext(name)[0], name)
        for path in (f"{stem}.{suffix}" for suffix in SIDECAR_SUFFIXES for stem in stems):
            if (sidecar := listing.nearby.get(path)) and path not in tables:
                member.setdefault("sidecars", {})[path] = sidecar.size
                member["version"] += f" {sidecar.version}"
        if name in described:
            member["metadata"], rows = described[name]
            member["version"] += " " + hash_bytes(ascii([row.values for row in rows]).encode())
        yield member
    yield from strays
