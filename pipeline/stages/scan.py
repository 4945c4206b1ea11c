"""Read one shard: its rows with their media keys for the index, and later the bytes of chosen rows."""

import contextlib
import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from pipeline.config.filters import Filter
from pipeline.config.job import Job
from pipeline.config.names import column_of, find_column, require_column, walk_fields
from pipeline.errors import RowError, ShardError, require
from pipeline.io import storage
from pipeline.io.keys import hash_bytes
from pipeline.io.schemas import ROWS, USER_PREFIX
from pipeline.io.text import printable
from pipeline.media import image
from pipeline.media.measures import MEDIA_INFO, measures_of
from pipeline.media.parts import part_of, runs
from pipeline.records import MediaInfo, Shard
from pipeline.sources.base import READ_FAULTS, Reader, Record, intact, is_damage
from pipeline.sources.columns import conform_columns, unify_columns
from pipeline.sources.cuts import Cutter
from pipeline.sources.labels import with_agreed_labels
from pipeline.sources.prefetch import map_prefetching
from pipeline.sources.rows import Row, RowReader, bundle_bits, changed, open_readers, read_staged
from pipeline.sources.rows.conversations import RowRequest
from pipeline.sources.rows.loader import Content
from pipeline.sources.rows.passthrough import Passthrough

T = TypeVar("T")

_PEEK_ROWS = 64


@dataclass(frozen=True)
class Scan:
    table: pa.Table  # schemas.ROWS, then MEDIA_INFO if the job measures, then the user's columns
    damage: str | None  # why some of the shard could not be read; its whole rows are in the table
    rows_seen: int  # before the sample and filter
    skipped: dict[str, int]  # members of an archive that are in no row, by suffix


def scan_shard(shard: Shard, job: Job, *, limit: int | None = None, staging: str | None = None) -> Scan:
    """Raises ShardError if no row can be read or storage fails, and ConfigError for a missing column."""
    scanner = _Scanner(shard, job, limit, staging)
    tables = list(scanner.tables(None))
    if len(tables) > 1:
        schema = unify_columns({table["source"][0].as_py(): table.schema for table in tables if len(table)})
        schema = with_agreed_labels(schema, [table.schema for table in tables])
        tables = [conform_columns(table, schema) for table in tables if len(table)] or tables[:1]
    return Scan(pa.concat_tables(tables), scanner.damage, scanner.rows_seen, dict(scanner.skipped))


def scan_batches(
    shard: Shard, job: Job, *, limit: int | None = None, staging: str | None = None, skipped: Counter[str] | None = None
) -> Iterator[pa.Table]:
    """The scan a few rows at a time, whose columns may differ. Damage raises ShardError after the last.

    `skipped` gains what `Scan.skipped` would hold, as far as the scan got when it ended or was closed.
    """
    scanner = _Scanner(shard, job, limit, staging)
    scanner.skipped = scanner.skipped if skipped is None else skipped
    with contextlib.closing(scanner.tables(_PEEK_ROWS)) as tables:
        yield from (table for table in tables if len(table) or not scanner.rows_given)
    if scanner.damage:
        raise ShardError(scanner.damage)


def rescan_rows(shard: Shard, job: Job, rows: pa.Table, places: Sequence[int], staging: str | None) -> pa.Table:
    """A scan's table, with the media of the rows at these places read again. Raises ShardError if storage fails."""
    if shard.format == "folder" and job.output and job.output.keep_media:  # its columns hold the media too
        return scan_shard(shard, job, limit=len(rows), staging=staging).table
    cutter, schema = Cutter.of(job.input, job.media), _own_schema(job)
    bits, chosen = cutter.number_bits, set(places)
    # A bad row stays bad until its shard changes, and may never have passed the filter.
    again: defaultdict[int, list[tuple[int, dict[str, Any]]]] = defaultdict(list)
    for at, old in enumerate(rows.select(["source", "source_row", "place", "error"]).to_pylist()):
        if old["place"] in chosen and (old["error"] or {}).get("code") != "bad_row":
            again[old["place"] >> bits].append((at, old))

    # A document that could not be read was one row, and may now be many.
    own: list[tuple[Any, ...]] = []
    cells: list[dict[str, Any]] = []
    replaced: list[int] = []
    found = _visit(shard, job, sorted(again), staging, lambda reader, _, *planned: (reader, reader.scan(*planned)))
    for place, (reader, scanned) in found:
        for at, old in again[place]:
            scanned.record = replace(scanned.record, source=old["source"], row=old["source_row"], place=place)
            number = old["place"] - (place << bits)
            for row in reader.cut(scanned, number):
                own.append(_own_values(replace(row, number=row.number or number), 0, bits, job))
                cells.append(row.cells)
                replaced.append(at)
    fresh = pa.concat_tables([rows.slice(at, 1) for at in replaced] or [rows.slice(0, 0)])
    made = _join(schema, own, pa.Table.from_pylist(cells, cutter.columns))
    for field, column in zip(made.schema, made.columns, strict=True):
        fresh = fresh.set_column(fresh.column_names.index(field.name), rows.field(field.name), column)
    # Not every type can be taken by index.
    slices, start, used = [], 0, 0
    for at, count in Counter(replaced).items():
        slices += [rows.slice(start, at - start), fresh.slice(used, count)]
        start, used = at + 1, used + count
    return pa.concat_tables([*slices, rows.slice(start)]).combine_chunks()


def fetch_media(
    shard: Shard, job: Job, wanted: Mapping[int, Sequence[MediaInfo]], staging: str | None
) -> Iterator[tuple[int, list[bytes] | RowError]]:
    """The encoded media of the rows at these places, in rising order. Raises ShardError if storage fails.

    A page or a frame comes as a PNG file.
    """
    for place, media in fetch_pixels(shard, job, wanted, staging, lambda info: (info.width, info.height)):
        if isinstance(media, RowError):
            yield place, media
        else:
            yield place, [each if isinstance(each, bytes) else image.as_png(each) for each in media]


def fetch_pixels(
    shard: Shard,
    job: Job,
    wanted: Mapping[int, Sequence[MediaInfo]],
    staging: str | None,
    size_of: Callable[[MediaInfo], tuple[int, int]],
) -> Iterator[tuple[int, list[bytes | np.ndarray] | RowError]]:
    """Like `fetch_media`, but a page or a frame comes as pixels, drawn at `size_of` it when its row's turn comes."""
    bits = Cutter.of(job.input, job.media).number_bits
    records = {at: list(own) for at, own in itertools.groupby(sorted(wanted), lambda place: place >> bits)}
    files = {at: [run[0] for run in runs(max(map(wanted.__getitem__, own), key=len))] for at, own in records.items()}
    for at, contents in _fetch_files(shard, job, files, staging):
        for place in records[at]:
            if not wanted[place]:
                yield place, []
            else:
                yield place, contents if isinstance(contents, RowError) else _drawn(contents, wanted[place], size_of)


def _drawn(
    contents: Sequence[Content], infos: Sequence[MediaInfo], size_of: Callable[[MediaInfo], tuple[int, int]]
) -> list[bytes | np.ndarray] | RowError:
    drawn: list[bytes | np.ndarray] = []
    for content, run in zip(contents, runs(infos), strict=True):
        for info in run:
            try:
                drawn.append(content if isinstance(content, bytes) else content.draw(info, size_of(info)))
            except RowError as error:
                part = part_of(info)
                return RowError(error.code, f"{part and part.name}: {error}", error.transient)
    return drawn


def _fetch_files(
    shard: Shard, job: Job, wanted: Mapping[int, Sequence[MediaInfo]], staging: str | None
) -> Iterator[tuple[int, list[Content] | RowError]]:
    places = deque(sorted(wanted))
    if all(info.staged for infos in wanted.values() for info in infos):
        # The shard is opened only from the first row whose staged copy is gone.
        remote = staging is not None and not storage.is_local(staging)
        copies = map_prefetching(
            lambda at: [read_staged(info, staging, job) for info in wanted[at]], list(places), lambda _: remote
        )
        for contents in itertools.takewhile(all, copies):
            yield places.popleft(), [data for data in contents if data]

    def load(reader: RowReader, place: int, _: Record, request: RowRequest | RowError) -> list[Content] | RowError:
        return reader.load(request, wanted[place])

    with contextlib.closing(_visit(shard, job, [at for at in places if wanted[at]], staging, load, False)) as rows:
        found = None
        for place in places:
            if not wanted[place]:
                yield place, []
                continue
            found = found if found and found[0] >= place else next(rows, None)
            yield found if found and found[0] == place else (place, changed(shard.name))


def _visit(
    shard: Shard,
    job: Job,
    places: list[int],
    staging: str | None,
    action: Callable[[RowReader, int, Record, RowRequest | RowError], T],
    checks: bool = True,
) -> Generator[tuple[int, T], None, None]:
    """Act on the rows at these rising places. Those of a file that is gone or broken are passed over."""

    def visit_file(reader: Reader, first: int, own: list[int]) -> Iterator[tuple[int, T]]:
        rows = RowReader(reader, job, staging, checks)
        with contextlib.closing(reader.records(own)) as records:
            planned = ((first + record.place, record, rows.plan(record)) for record in records)
            yield from map_prefetching(
                lambda row: (row[0], action(rows, *row)), planned, lambda row: rows.waits(row[2])
            )

    for first, reader in open_readers(shard, job):
        end = first + (1 << bundle_bits(job)) if shard.format == "bundle" else math.inf
        if own := [place - first for place in places if first <= place < end]:
            try:
                with reader:
                    yield from visit_file(reader, first, own)
            except READ_FAULTS as error:
                if not is_damage(error) and not isinstance(error, FileNotFoundError):
                    raise ShardError(_describe(reader, "cannot be read", error)) from None


class _Scanner:
    def __init__(self, shard: Shard, job: Job, limit: int | None, staging: str | None) -> None:
        self._shard = shard
        self._job = job
        self._limit = limit
        self._staging = staging
        self._filter = None if job.input.filter is None else Filter(job.input.filter)
        self._schema = _own_schema(job)
        self._cutter = Cutter.of(job.input, job.media)
        require(
            not (self._cutter.splits and job.output and job.output.keep_media),
            "output.keep_media would copy a whole file into the row of each page or segment: turn it off.",
        )
        self._faults: list[str] = []
        self.rows_seen = 0
        self.rows_given = 0
        self.skipped: Counter[str] = Counter()

    @property
    def damage(self) -> str | None:
        more = f" ({len(self._faults) - 3} more files are damaged)" if len(self._faults) > 3 else ""
        return " ".join(self._faults[:3]) + more or None

    def tables(self, size: int | None) -> Generator[pa.Table, None, None]:
        for first, reader in open_readers(self._shard, self._job):
            try:
                with reader:
                    yield from self._scan_file(reader, first, size)
            finally:
                self.skipped.update(reader.skipped)
            if self.rows_given == self._limit:
                return

    def _scan_file(self, reader: Reader, first: int, size: int | None) -> Iterator[pa.Table]:
        columns = Passthrough(reader, bool(self._job.output and self._job.output.keep_media))
        own: list[tuple[Any, ...]] = []
        cells: list[dict[str, Any]] = []
        seen, bits = self.rows_seen, self._cutter.number_bits
        try:
            try:
                for row in self._rows(reader):
                    columns.add(row.record.values, row.contents)
                    own.append(_own_values(row, first, bits, self._job))
                    cells.append(row.cells)
                    if len(own) == size:
                        yield _join(self._schema, own, self._with_cells(columns.take(), cells))
                        own, cells = [], []
            except READ_FAULTS as error:
                if self.rows_seen == seen or not is_damage(error):
                    raise
                self._faults.append(_describe(reader, "is damaged", error))
            yield _join(self._schema, own, self._with_cells(columns.take(), cells))
        except READ_FAULTS as error:
            if self._shard.format != "bundle" or not (is_damage(error) or isinstance(error, FileNotFoundError)):
                raise ShardError(_describe(reader, "cannot be read", error)) from None
            self._faults.append(_describe(reader, "cannot be read", error))
            yield self._schema.empty_table()

    def _with_cells(self, user: pa.Table, cells: list[dict[str, Any]]) -> pa.Table:
        """A user's column that has the name of one of ours is kept as `input_NAME`."""
        if not (ours := self._cutter.columns):
            return user
        fields = []
        for field in user.schema:
            name = field.name
            while name.lower() in ours.names or (name != field.name and name in user.column_names):
                name = f"input_{name}"
            fields.append(field.with_name(name))
        made = pa.Table.from_pylist(cells, ours)
        return pa.Table.from_arrays([*user.columns, *made.columns], schema=pa.schema([*fields, *ours]))

    def _rows(self, reader: Reader) -> Iterator[Row]:
        self._check_columns(reader)
        rows = RowReader(reader, self._job, self._staging)
        with contextlib.closing(reader.records()) as records:
            left = self._limit and self._limit - self.rows_given
            chosen = itertools.islice(filter(self._chooses, records), left)
            planned = ((record, rows.plan(record)) for record in chosen)
            scanned = map_prefetching(lambda item: rows.scan(*item), planned, lambda item: rows.waits(item[1]))
            with contextlib.closing(scanned):
                for row in itertools.islice(itertools.chain.from_iterable(map(rows.cut, scanned)), left):
                    self.rows_given += 1
                    yield row

    def _check_columns(self, reader: Reader) -> None:
        config = self._job.input
        named = dict.fromkeys(self._filter.columns if self._filter else (), "input.filter")
        named |= dict.fromkeys(config.media or (), "input.media") | ({config.id: "input.id"} if config.id else {})
        if named and (names := reader.column_names([name.partition(".")[0] for name in named])):
            for name, setting in named.items():
                nested = not find_column(name, names) and column_of(name, names)
                require_column(name, _fields(reader, nested, name) if nested else names, setting, reader.source)

    def _chooses(self, record: Record) -> bool:
        self.rows_seen += 1
        config = self._job.input
        if config.sample is not None:
            draw = hash_bytes(f"{config.seed} {_row_id(record)}".encode())
            if int(draw[:13], 16) >= config.sample * 16**13:
                return False
        try:
            return record.error is not None or self._filter is None or self._filter.keeps(record.values)
        except RowError as error:
            record.error = error
            return True


def _fields(reader: Reader, column: str, needed: str) -> Collection[str]:
    """The dotted names inside a column, from as many rows as it takes to find the one needed."""
    names: dict[str, None] = {}
    with contextlib.closing(reader.records()) as records:
        for record in intact(records):
            with contextlib.suppress(RowError):
                names.update((name, None) for name, _ in walk_fields(column, record.values.get(column)))
            if find_column(needed, names):
                break
    return names if len(names) > 1 else [needed]  # a column that is always null shows nothing


def _row_id(record: Record) -> str:
    return f"{record.source}#{record.row}"


def _own_schema(job: Job) -> pa.Schema:
    return ROWS.append(MEDIA_INFO) if job.media.measure else ROWS


def _own_values(row: Row, first: int, bits: int, job: Job) -> tuple[Any, ...]:
    record = row.record
    media = [vars(info) for info in row.media]
    error = row.error and row.error.as_record()
    part = f"/{row.number}" if row.number else f"/{row.piece + 1}-" if row.piece else ""
    place = (first + record.place) << bits | row.number
    values = _row_id(record) + part, record.source, record.row, place, media, row.messages, row.sampling, error
    return (*values, list(map(measures_of, row.media))) if job.media.measure else values


def _join(schema: pa.Schema, own: list[tuple[Any, ...]], user: pa.Table) -> pa.Table:
    arrays = [pa.array([values[at] for values in own], field.type) for at, field in enumerate(schema)]
    fields = [field.with_name(USER_PREFIX + field.name) for field in user.schema]
    return pa.Table.from_arrays([*arrays, *user.columns], schema=pa.schema([*schema, *fields]))


def _describe(reader: Reader, what: str, error: Exception) -> str:
    reason = "it does not exist" if isinstance(error, FileNotFoundError) else str(error).strip().rstrip(".")
    return printable(storage.redact(f"{reader.source} {what}: {reason or type(error).__name__}."))
