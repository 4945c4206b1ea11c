"""Answers by request key, in immutable Parquet files that any number of jobs may read and add to.

A file is sorted by key and covers the keys with one prefix. Engines add small files that cover every
key; compaction merges files into a set that divides the keys between them. A file's footer holds 32 bits of
each of its keys, so a look-up reads answers only where it will find one.
"""

import re
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pybase64

from pipeline.errors import MmpipeError
from pipeline.io import storage, tables
from pipeline.io.schemas import ANSWERS
from pipeline.state.folder import SUFFIX

_NAME = re.compile(r"([0-9a-f]+)-(\d+)-(\d+)-(\d+)" + re.escape(SUFFIX))
_ROW_GROUP = 1024  # the answers that are read to find one
_TAGS = b"mmpipe.tags"
_SET_ID_DIGITS = 30  # before format version 3 it was 32, and files had no tags
_MAX_UNTAGGED = 100_000  # answers, above which they are written again with tags
_MAX_SETS = 16  # a look-up opens one file of each set
_LISTINGS = 8
_REMEMBERED_FILES = 64  # in each process, at up to 1 MB each


@dataclass(frozen=True)
class AnswerFile:
    set_id: str
    bits: int
    prefix: int
    rows: int

    @property
    def name(self) -> str:
        return f"{self.set_id}-{self.bits}-{self.prefix}-{self.rows}{SUFFIX}"


def new_set_id() -> str:
    return uuid.uuid4().hex[:_SET_ID_DIGITS]


def best_answers(answers: pa.Table) -> pa.Table:
    """One row a key, sorted by key: its earliest success, or else its latest error."""
    failed = pc.is_valid(answers["error"])
    order = pa.table(
        {
            "key": answers["key"],
            "failed": failed,
            "time": pc.if_else(failed, pc.negate(answers["time"]), answers["time"]),
        }
    )
    ranking = pc.sort_indices(order, [(name, "ascending") for name in order.column_names])
    return answers.take(ranking.take(tables.run_starts(order["key"].take(ranking))))


@dataclass(frozen=True)
class AnswerStore:
    uri: str

    def files(self) -> list[AnswerFile]:
        matches = filter(None, map(_NAME.fullmatch, storage.list_names(self.uri)))
        return [AnswerFile(match[1], *map(int, match.groups()[1:])) for match in matches]

    def add(self, answers: pa.Table, set_id: str | None = None, bits: int = 0, prefix: int = 0) -> int:
        """Write one file, and return how many keys it answers."""
        answers = best_answers(_with_columns(answers, ANSWERS.names))
        file = AnswerFile(set_id or new_set_id(), bits, prefix, len(answers))
        tags = _tags(file, tables.key_prefixes(answers["key"], 60))
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(sink, answers.schema, compression="zstd", write_statistics=["key"]) as writer:
            writer.write_table(answers, _ROW_GROUP)
            writer.add_key_value_metadata({_TAGS: pybase64.b64encode(tags.tobytes())})
        storage.write_bytes(self._path(file), sink.getvalue().to_pybytes())
        return file.rows

    def remove(self, files: Iterable[AnswerFile]) -> None:
        storage.remove([self._path(file) for file in files])

    def copy_from(self, other: "AnswerStore") -> None:
        """Other jobs may be using either store."""

        def copy(file: AnswerFile) -> None:
            with suppress(FileNotFoundError):  # merged into a file that the next listing shows
                storage.write_bytes(self._path(file), storage.read_bytes(other._path(file)))

        seen = set(self.files())
        while fresh := set(other.files()) - seen:
            tables.in_threads(copy, fresh)
            seen |= fresh

    def read(self, file: AnswerFile, columns: Sequence[str] = ANSWERS.names) -> pa.Table:
        """A file's answers, or none if another job has merged it away."""
        try:
            return _with_columns(tables.read_table(self._path(file), columns), columns)
        except FileNotFoundError:
            return ANSWERS.empty_table().select(columns)

    def count_run(self, run: str, files: Iterable[AnswerFile]) -> Counter[str]:
        """The answers and errors that one run has stored in these files, under the summary's names."""
        counts: Counter[str] = Counter()
        for file in files:
            errors = self.read(file, ["run", "error"]).filter(pc.field("run") == run)["error"]
            counts.update(requests_generated=errors.null_count, requests_failed=len(errors) - errors.null_count)
        return counts

    def look_up(self, keys: pa.ChunkedArray, columns: Sequence[str] = ANSWERS.names) -> pa.Table:
        """The best stored answer for each of the keys that has one."""
        wanted = pc.unique(keys).drop_null()
        prefixes = np.sort(tables.key_prefixes(wanted, 60))
        found = [ANSWERS.empty_table().select(columns)]
        seen: set[AnswerFile] = set()
        # Compaction writes before it removes, so whatever vanishes meanwhile shows in the next listing.
        for attempt in range(_LISTINGS):
            listed = set(self.files())
            fresh = [file for file in listed - seen if len(_covered(file, prefixes))]
            parts = tables.in_threads(lambda file: self._search(file, wanted, prefixes, columns), fresh)
            found += [part for part in parts if part is not None]
            if attempt and seen <= listed and all(part is not None for part in parts):
                return best_answers(pa.concat_tables(found))
            seen = listed
        raise MmpipeError(f"The answers in {self.uri} keep moving while they are read; run again.")

    def _search(
        self, file: AnswerFile, wanted: pa.Array, prefixes: np.ndarray, columns: Sequence[str]
    ) -> pa.Table | None:
        uri, tags = self._path(file), _tags(file, _covered(file, prefixes))
        try:
            if file.bits and not len(_places(_remembered_tags(uri, file), tags)):
                return ANSWERS.empty_table().select(columns)
            with tables.open_parquet(uri) as parquet:
                spans = _places(_stored_tags(parquet, file), tags) // parquet.metadata.row_group(0).num_rows
                groups = {group for first, last in np.unique(spans, axis=0) for group in range(first, last + 1)}
                if not groups:
                    return ANSWERS.empty_table().select(columns)
                answers = _with_columns(parquet.read_row_groups(sorted(groups), columns), columns)
        except FileNotFoundError:
            return None
        # Hashing the smaller side keeps a small file cheap beside a large set of keys.
        if len(answers) < len(wanted):
            wanted = wanted.filter(pc.is_in(wanted, answers["key"].combine_chunks()))
        return answers.filter(pc.is_in(answers["key"], wanted))

    def to_compact(self) -> list[AnswerFile]:
        """The files to merge now, if any. A large set is rewritten only once the smaller ones match it."""
        files = self.files()
        sizes: Counter[str] = Counter()
        for file in files:
            sizes[file.set_id] += file.rows
        untagged = [file for file in files if len(file.set_id) != _SET_ID_DIGITS]
        if sum(file.rows for file in untagged) > _MAX_UNTAGGED:
            return untagged
        if len(sizes) <= _MAX_SETS:
            return []
        chosen: set[str] = set()
        rows = 0
        for set_id, size in sorted(sizes.items(), key=lambda pair: pair[1]):
            if len(sizes) - len(chosen) < _MAX_SETS // 2 and size > rows:
                break
            chosen.add(set_id)
            rows += size
        return [file for file in files if file.set_id in chosen]

    def _path(self, file: AnswerFile) -> str:
        return storage.join(self.uri, file.name)


def _with_columns(answers: pa.Table, names: Sequence[str]) -> pa.Table:
    """A column that was added after these answers were stored is null."""
    schema = pa.schema(map(ANSWERS.field, names))
    has = answers.column_names
    return pa.table(
        [answers[own.name] if own.name in has else pa.nulls(len(answers), own.type) for own in schema], schema
    )


def _covered(file: AnswerFile, prefixes: np.ndarray) -> np.ndarray:
    """Of rising 60-bit prefixes, those in the file's range."""
    start, end = np.searchsorted(prefixes, np.array([file.prefix, file.prefix + 1]) << (60 - file.bits))
    return prefixes[start:end]


def _tags(file: AnswerFile, prefixes: np.ndarray) -> np.ndarray:
    """The 32 bits after those that all of the file's keys share. They rise as the keys do."""
    return (prefixes >> (28 - file.bits)).astype("<u4")


def _stored_tags(parquet: pq.ParquetFile, file: AnswerFile) -> np.ndarray:
    held = np.empty(0, "<u4")
    with suppress(KeyError, ValueError):
        held = np.frombuffer(pybase64.b64decode(parquet.metadata.metadata[_TAGS], validate=True), "<u4")
    if len(held) != parquet.metadata.num_rows:  # as before format version 3
        held = _tags(file, tables.key_prefixes(parquet.read(["key"])["key"], 60))
    return held


@lru_cache(_REMEMBERED_FILES)
def _remembered_tags(uri: str, file: AnswerFile) -> np.ndarray:
    """For the files of large sets, which every wave searches and seldom finds anything in."""
    with tables.open_parquet(uri) as parquet:
        return _stored_tags(parquet, file)


def _places(held: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The first and last row of each wanted tag that is held. Several keys may share a tag."""
    starts, ends = np.searchsorted(held, wanted), np.searchsorted(held, wanted, "right")
    return np.stack([starts, ends - 1], axis=1)[starts < ends]
