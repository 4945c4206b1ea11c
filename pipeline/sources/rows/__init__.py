"""From a reader's records to what each row asks: its media, conversation and settings."""

import contextlib
import json
import threading
import weakref
from collections import deque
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
from pipeline.media.containers import DOCUMENT, opened_by
from pipeline.media.parts import PartedFile, file_digest
from pipeline.media.parts.base import Found
from pipeline.records import MediaInfo, Shard
from pipeline.sources import cells
from pipeline.sources.base import Reader, Record
from pipeline.sources.cuts import Cutter
from pipeline.sources.discovery import source_of
from pipeline.sources.formats import reader_class
from pipeline.sources.roles import Columns, Roles, is_stem
from pipeline.sources.rows.conversations import RowRequest, read_request
from pipeline.sources.rows.loader import Content, Loader, Reference, as_content, digest_of, name_of
from pipeline.sources.rows.stems import Stems
from pipeline.sources.rows.unread import Unread, refuse_pixels

_REMEMBERED = 1 << 16
_PARTS_REMEMBERED = 1 << 10
_FILES_HELD = 4


@dataclass(frozen=True)
class _Held:
    file: PartedFile
    staged: str | None = None


@dataclass
class Row:
    record: Record
    media: list[MediaInfo] = field(default_factory=list)
    messages: str | None = None
    sampling: str | None = None
    error: RowError | None = None
    contents: dict[str, bytes] = field(default_factory=dict)  # media outside columns, if the output keeps it
    request: RowRequest | None = None
    files: list[MediaInfo | _Held] = field(default_factory=list)  # one for each of the request's media
    number: int = 0  # of its page or segment, if its record gives many rows
    piece: int = 0  # if it stands for all the rows of one piece of a long file, how many come before them
    cells: dict[str, Any] = field(default_factory=dict)  # of Cutter.columns


def bundle_bits(job: Job) -> int:
    """In a bundle of tables, a record's place is the file's index, and then this many bits for the place within it."""
    return 32 if Cutter.of(job.input, job.media).splits else 40


def open_readers(shard: Shard, job: Job) -> Iterator[tuple[int, Reader]]:
    """A reader for each file of the shard, with the number that its places are raised by."""
    opened, bits = opened_by(job.input, job.media), bundle_bits(job)
    if shard.format != "bundle":
        yield 0, reader_class(shard.format)(shard.uri, source_of(shard), shard.detail, job.input, opened)
        return
    for index, member in enumerate(shard.detail["members"]):
        uri = storage.join(shard.uri, member["name"])
        yield index << bits, reader_class(member["format"])(uri, printable(member["name"]), {}, job.input, opened)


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
        self._cutter = Cutter.of(job.input, job.media)
        self._splits = self._cutter.splits
        self._known_parts: dict[tuple[str, float, int], tuple[MediaInfo, Found]] = {}
        # Each may hold a copy on disk, so only the latest are kept for the rows that name them again.
        self._held: weakref.WeakValueDictionary[str, _Held] = weakref.WeakValueDictionary()
        self._latest: deque[_Held] = deque(maxlen=_FILES_HELD)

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
            request = read_request(
                values, columns.asks, found, bool(found or expected), self._job.input.max_depth, self._reader.opened
            )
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
        """All that may wait for storage. `cut` finishes the row."""
        if isinstance(request, RowError):
            return Row(record, error=self._located(record, request))
        row = Row(record, request=request)
        for at, reference in enumerate(request.media):
            try:
                row.files.append(self._identify(reference, row))
            except RowError as error:
                return Row(record, error=self._located(record, error, _name_in(request, at)))
        row.sampling = json.dumps(request.sampling) if request.sampling else None
        return row

    def cut(self, row: Row, only: int = 0) -> Iterator[Row]:
        """The rows that a scanned record gives: itself, or its pages or segments, or `only` that one of them."""
        detail = self._reader.detail
        piece = slice(detail["start"], detail["stop"]) if "cut" in detail else slice(0, None)
        splitting = [each for each in row.files if isinstance(each, _Held) and each.file.kind in self._splits]
        if row.error or not splitting:
            row = self._filled(row)
            row.piece = piece.start
            yield row
            return
        try:
            if len(splitting) > 1:
                raise RowError("bad_row", "it holds several files to make rows of: name one column in input.media")
            numbers = [only] if only else self._cutter.numbers(splitting[0].file)[piece]
        except RowError as error:
            assert row.request is not None
            name = _name_in(row.request, row.files.index(splitting[0]))
            yield Row(row.record, error=self._located(row.record, error, name), piece=piece.start)
            return
        for number in numbers:
            yield self._filled(
                Row(row.record, sampling=row.sampling, request=row.request, files=row.files, number=number)
            )

    def _filled(self, row: Row) -> Row:
        if row.request is None:
            return row
        given: list[list[MediaInfo]] = []
        for at, each in enumerate(row.files):
            try:
                given.append([each] if isinstance(each, MediaInfo) else self._parts(each, row, sum(map(len, given))))
            except RowError as error:
                failure = self._located(row.record, error, _name_in(row.request, at))
                return Row(row.record, error=failure, number=row.number, cells=row.cells)
        row.media = [info for infos in given for info in infos]
        row.messages = row.request.messages_json([[info.kind for info in infos] for infos in given])
        return row

    def _parts(self, held: _Held, row: Row, before: int) -> list[MediaInfo]:
        """A row's cells describe the file that it was cut from, or else its first document and its first video."""
        file, cutter = held.file, self._cutter
        is_cut = file.kind in self._splits
        moments = cutter.moments(file, row.number)
        cutter.check_count(before + len(moments))
        row.cells |= cutter.values(file, row.number, ()) if is_cut else {}
        parts = [self._part(file, where, position) for position, where in enumerate(moments)]
        cells = cutter.values(file, row.number, [found for _, found in parts])
        row.cells = row.cells | cells if is_cut else cells | row.cells
        return [replace(info, staged=held.staged) for info, _ in parts]

    def _part(self, file: PartedFile, where: float, position: int) -> tuple[MediaInfo, Found]:
        if len(self._known_parts) > _PARTS_REMEMBERED:
            self._known_parts.clear()
        if (name := (file.digest, where, position)) not in self._known_parts:
            try:
                self._known_parts[name] = file.identify(where, position, self._job.dedupe)
            except RowError as error:
                at = f"page {where}" if file.kind == DOCUMENT else f"at {where:g} s"
                raise RowError(error.code, f"{at}: {error}", error.transient) from None
        return self._known_parts[name]

    def load(self, request: RowRequest | RowError, infos: Sequence[MediaInfo]) -> list[Content] | RowError:
        """The files that the scan saw. `infos` has one of each file's pictures."""
        if isinstance(request, RowError) or len(request.media) != len(infos):
            return changed(self._reader.source)
        contents = []
        for reference, info in zip(request.media, infos, strict=True):
            try:
                content = read_staged(info, self._staging, self._job) or self._stems.load(reference)
            except RowError as error:
                return changed(name_of(reference) or self._reader.source, str(error))
            if digest_of(content) != file_digest(info):
                return changed(name_of(reference) or self._reader.source)
            contents.append(content)
        return contents

    def _identify(self, reference: Reference, row: Row) -> MediaInfo | _Held:
        if not isinstance(reference, str) or cells.is_inline(reference):
            return self._read_and_identify(reference, row)
        with self._loading.setdefault(reference, threading.Lock()):
            name = f"at {reference}"
            if (found := self._known.get(name) or self._held.get(name)) is None:
                found = self._read_and_identify(reference, row)
                if isinstance(found, MediaInfo):
                    self._known[name] = found
                else:
                    self._held[name] = found
                    self._latest.append(found)
            return found

    def _read_and_identify(self, reference: Reference, row: Row) -> MediaInfo | _Held:
        content = self._stems.load(reference)
        digest = digest_of(content)
        found = self._identify_bytes(content, digest) if isinstance(content, bytes) else _Held(content)
        if self._job.output and self._job.output.keep_media:
            names = [name for name, blob in (row.record.blobs or {}).items() if blob is reference]
            row.contents.update({name: _bytes_of(content) for name in names})
        if self._staging is None or not self._loader.is_fetched(reference):
            return found
        storage.write_bytes(storage.join(self._staging, digest), _bytes_of(content))
        return replace(found, staged=digest)

    def _identify_bytes(self, data: bytes, digest: str) -> MediaInfo:
        with self._decoding:
            if len(self._known) > _REMEMBERED:
                self._known.clear()
                self._loading.clear()
            if (info := self._known.get(digest)) is None:
                dedupe = self._job.dedupe
                info = self._known[digest] = media.identify(data, self._job.media, dedupe.by, digest, bool(dedupe.near))
            return info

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


def _name_in(request: RowRequest, at: int) -> str:
    return name_of(request.media[at]) or (f"file {at + 1}" if len(request.media) > 1 else "")


def _bytes_of(content: Content) -> bytes:
    return content if isinstance(content, bytes) else content.read()


def read_staged(info: MediaInfo, staging: str | None, job: Job) -> Content | None:
    if staging is None or info.staged is None:
        return None
    try:
        data = storage.read_bytes(storage.join(staging, info.staged))
    except OSError:
        return None
    is_same = hash_bytes(data) == file_digest(info)
    return as_content(data, opened_by(job.input, job.media), job.media) if is_same else None


def changed(name: str, reason: str = "it changed after it was indexed") -> RowError:
    return RowError("changed", printable(storage.redact(f"{name}: {reason}")), transient=True)


def _root_of(reader: Reader) -> str:
    """The input's root, or the shard's own folder if a file list put it elsewhere."""
    inside = reader.uri.endswith(f"/{reader.source}") and "members" not in reader.detail
    root = reader.uri[: -len(reader.source) - 1] if inside else ""
    return root if root.partition(":")[2] != "/" and root else reader.folder
