"""Answers by request key, in immutable Parquet files that any number of jobs may read and add to.

A file is sorted by key and covers the keys with one prefix. Engines add small files that cover every
key; compaction merges files into a set that divides the keys between them.
"""

import re
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import MmpipeError
from pipeline.io import storage, tables
from pipeline.io.schemas import ANSWERS
from pipeline.state.folder import SUFFIX

_NAME = re.compile(r"([0-9a-f]+)-(\d+)-(\d+)-(\d+)" + re.escape(SUFFIX))
_ROW_GROUP = 8192
_MAX_SETS = 16  # a look-up opens one file of each set
_LISTINGS = 8


@dataclass(frozen=True)
class AnswerFile:
    set_id: str
    bits: int
    prefix: int
    rows: int

    @property
    def name(self) -> str:
        return f"{self.set_id}-{self.bits}-{self.prefix}-{self.rows}{SUFFIX}"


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
        answers = best_answers(answers.select(ANSWERS.names))
        file = AnswerFile(set_id or uuid.uuid4().hex, bits, prefix, len(answers))
        storage.write_bytes(self._path(file), tables.to_parquet(answers, row_group_size=_ROW_GROUP))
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

    def read(self, file: AnswerFile) -> pa.Table:
        """A file's answers, or none if another job has merged it away."""
        try:
            return tables.read_table(self._path(file))
        except FileNotFoundError:
            return ANSWERS.empty_table()

    def look_up(self, keys: pa.ChunkedArray, columns: Sequence[str] = ANSWERS.names) -> pa.Table:
        """The best stored answer for each of the keys that has one."""
        wanted = pc.unique(keys).drop_null()
        prefixes = np.sort(tables.key_prefixes(wanted, 60))
        found = [ANSWERS.empty_table().select(columns)]
        seen: set[AnswerFile] = set()
        # Compaction writes before it removes, so whatever vanishes meanwhile shows in the next listing.
        for attempt in range(_LISTINGS):
            listed = set(self.files())
            fresh = [file for file in listed - seen if _may_hold(file, prefixes)]
            parts = tables.in_threads(lambda file: self._search(file, wanted, prefixes, columns), fresh)
            found += [part for part in parts if part is not None]
            if attempt and seen <= listed and all(part is not None for part in parts):
                return best_answers(pa.concat_tables(found))
            seen = listed
        raise MmpipeError(f"The answers in {self.uri} keep moving while they are read; run again.")

    def _search(
        self, file: AnswerFile, wanted: pa.Array, prefixes: np.ndarray, columns: Sequence[str]
    ) -> pa.Table | None:
        try:
            with tables.open_parquet(self._path(file)) as parquet:
                groups = []
                for group in range(parquet.num_row_groups):
                    bounds = parquet.metadata.row_group(group).column(0).statistics
                    if _any_between(prefixes, int(bounds.min[:15], 16), int(bounds.max[:15], 16) + 1):
                        groups.append(group)
                answers = parquet.read_row_groups(groups, columns)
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


def _may_hold(file: AnswerFile, prefixes: np.ndarray) -> bool:
    shift = 60 - file.bits
    return _any_between(prefixes, file.prefix << shift, (file.prefix + 1) << shift)


def _any_between(rising: np.ndarray, low: int, high: int) -> bool:
    return bool(np.searchsorted(rising, low) < np.searchsorted(rising, high))
