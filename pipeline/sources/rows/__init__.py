"""From a reader's records to what each row asks: its media, conversation and settings."""

import contextlib
import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline import media
from pipeline.config.job import Job
from pipeline.config.names import column_of, find_column, read_field
from pipeline.errors import RowError
from pipeline.io import storage
from pipeline.io.keys import hash_bytes
from pipeline.io.text import printable
from pipeline.records import MediaInfo, Shard
from pipeline.sources import cells
from pipeline.sources.base import Reader, Record
from pipeline.sources.discovery import source_of
from pipeline.sources.formats import reader_class
from pipeline.sources.roles import Columns, Roles, is_stem
from pipeline.sources.rows.conversations import RowRequest, read_request
from pipeline.sources.rows.loader import Loader, Reference, name_of
from pipeline.sources.rows.stems import Stems
from pipeline.sources.rows.unread import Unread, refuse_pixels

PART_BITS = 40  # in a bundle of tables, a place is the file's index and then the place within it
_REMEMBERED = 1 << 16


@dataclass
class Row:
    record: Record
    media: list[MediaInfo] = field(default_factory=list)
    messages: str | None = None
    sampling: str | None = None
    error: RowError | None = None
    contents: dict[str, bytes] = field(default_factory=dict)  # media outside columns, if the output keeps it


def open_readers(shard: Shard, job: Job) -> Iterator[tuple[int, Reader]]:
    """A reader for each file of the shard, with the number that its places are raised by."""
    if shard.format != "bundle":
        yield 0, reader_class(shard.format)(shard.uri, source_of(shard), shard.detail, job.input)
        return
    for index, member in enumerate(shard.detail["members"]):
        uri = storage.join(shard.uri, member["name"])
        yield index << PART_BITS, reader_class(member["format"])(uri, printable(member["name"]), {}, job.input)


class RowReader:
    """Its methods may run in several threads at once."""

    def __init__(self, reader: Reader, job: Job, staging: str | None, checks: bool = True) -> None:
        """`checks` looks for unread media, which rows that have been indexed are past."""
        self._reader = reader
        self._job = job
        self._staging = staging
        self._loader = Loader(_root_of(reader), reader.folder, job.input, job.media)
        reader.resources.callback(self._loader.close)
        self._stems = Stems(reader, self._loader)
        named, evidence = job.input.media, reader.roles.evidence
        # Where the table's rows mostly get their media, though one row may lack the very key.
        self._expected = named or tuple(
            name for groups in reader.roles.among(tuple(evidence)).choices for name in groups[0]
        )
        if not self._expected and (stems := self._stems.find_column()):
            self._expected, reader.roles = stems, Roles(stems, evidence)
        self._roles = reader.roles
        self._media_optional = job.input.media_optional or job.only_dedupes
        self._unread = Unread(reader) if checks and named is None else None
        self._decoding = threading.Lock()  # threads overlap waits; one decode at a time bounds memory
        self._known: dict[str, MediaInfo] = {}  # by digest, and by path or URL
        self._loading: dict[str, threading.Lock] = {}

    def plan(self, record: Record) -> RowRequest | RowError:
        try:
            if record.error is not None:
                raise record.error
            values = record.values
            columns = self._roles.among(tuple(values))
            held = self._media_cells(record, columns)
            found = [item for name, cell in held.items() for item in _references(name, cell)]
            named = self._job.input.media
            if record.blobs is not None:
                names = list(record.blobs) if named is None else [name for name in named if name in record.blobs]
                found = [record.blobs[name] for name in names] + found
            expected = self._expected or columns.media
            request = read_request(values, columns.asks, found, bool(found or expected), self._job.input.max_depth)
            if len(request.media) > (most := self._job.media.max_per_row):
                raise RowError("too_large", f"it has {len(request.media)} files, over media.max_per_row ({most})")
            lacks_media = expected and not request.media and not request.messages
            if self._unread:
                read = [*found, *request.media]
                sources = tuple(held) if read else expected if lacks_media else None
                self._unread.check(values, sources, request.column, read)
            if lacks_media and not self._media_optional:
                raise RowError(
                    "no_media",
                    f"its {', '.join(expected[:4])} is empty: set input.media_optional to ask such rows without media",
                )
            return request
        except RowError as error:
            return error

    def _media_cells(self, record: Record, columns: Columns) -> Mapping[str, Any]:
        if record.blobs is None:
            return columns.media_of(record.values)
        if self._job.input.media is None:
            return {}
        return {name: cell for name, cell in columns.media_of(record.values).items() if name not in record.blobs}

    def waits(self, request: RowRequest | RowError) -> bool:
        return isinstance(request, RowRequest) and any(map(self._loader.is_remote, request.media))

    def scan(self, record: Record, request: RowRequest | RowError) -> Row:
        if isinstance(request, RowError):
            return Row(record, error=self._located(record, request))
        row = Row(record)
        for at, reference in enumerate(request.media):
            try:
                row.media.append(self._identify(reference, row))
            except RowError as error:
                name = name_of(reference) or (f"file {at + 1}" if len(request.media) > 1 else "")
                return Row(record, error=self._located(record, error, name))
        row.messages = request.messages_json([info.kind for info in row.media])
        row.sampling = json.dumps(request.sampling) if request.sampling else None
        return row

    def load(self, request: RowRequest | RowError, infos: Sequence[MediaInfo]) -> list[bytes] | RowError:
        """The bytes that the scan saw."""
        if isinstance(request, RowError) or len(request.media) != len(infos):
            return changed(self._reader.source)
        contents = []
        for reference, info in zip(request.media, infos, strict=True):
            try:
                data = read_staged(info, self._staging) or self._stems.load(reference)
            except RowError as error:
                return changed(name_of(reference) or self._reader.source, str(error))
            if hash_bytes(data) != info.digest:
                return changed(name_of(reference) or self._reader.source)
            contents.append(data)
        return contents

    def _identify(self, reference: Reference, row: Row) -> MediaInfo:
        if not isinstance(reference, str) or cells.is_inline(reference):
            return self._read_and_identify(reference, row)
        with self._loading.setdefault(reference, threading.Lock()):
            if (info := self._known.get(f"at {reference}")) is None:
                info = self._known[f"at {reference}"] = self._read_and_identify(reference, row)
            return info

    def _read_and_identify(self, reference: Reference, row: Row) -> MediaInfo:
        data = self._stems.load(reference)
        digest = hash_bytes(data)
        with self._decoding:
            if len(self._known) > _REMEMBERED:
                self._known.clear()
                self._loading.clear()
            if (info := self._known.get(digest)) is None:
                dedupe = self._job.dedupe
                info = self._known[digest] = media.identify(data, self._job.media, dedupe.by, digest, bool(dedupe.near))
        if self._job.output and self._job.output.keep_media:
            row.contents.update({name: data for name, blob in (row.record.blobs or {}).items() if blob is reference})
        if self._staging is None or not self._loader.is_fetched(reference):
            return info
        storage.write_bytes(storage.join(self._staging, digest), data)
        return replace(info, staged=digest)

    def _located(self, record: Record, error: RowError, name: str = "") -> RowError:
        where = [f"{record.source} {record.label}".strip()]
        if self._job.input.id and column_of(named := self._job.input.id, record.values):
            with contextlib.suppress(RowError):
                where[0] += (
                    f" ({find_column(named, record.values) or named} {str(read_field(record.values, named))[:80]})"
                )
        if name and name != record.source:
            where.append(name)
        message = storage.redact(": ".join([*where, error.message]))
        return RowError(error.code, printable(message), error.transient)


def _references(name: str, cell: Any) -> list[Reference]:
    try:
        return list(cells.references(str(cell) if type(cell) is int and is_stem(name) else cell))
    except RowError:
        refuse_pixels(name, cell)
        raise


def read_staged(info: MediaInfo, staging: str | None) -> bytes | None:
    if staging is None or info.staged is None:
        return None
    try:
        data = storage.read_bytes(storage.join(staging, info.staged))
    except OSError:
        return None
    return data if hash_bytes(data) == info.digest else None


def changed(name: str, reason: str = "it changed after it was indexed") -> RowError:
    return RowError("changed", printable(storage.redact(f"{name}: {reason}")), transient=True)


def _root_of(reader: Reader) -> str:
    """The input's root, or the shard's own folder if a file list put it elsewhere."""
    inside = reader.uri.endswith(f"/{reader.source}") and "members" not in reader.detail
    root = reader.uri[: -len(reader.source) - 1] if inside else ""
    return root if root.partition(":")[2] != "/" and root else reader.folder
