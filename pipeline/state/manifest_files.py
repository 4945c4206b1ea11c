"""The manifest's two files: a base that is seldom written, and what has changed since.

The changes name their base, so writing a new base replaces both files in one step.
"""

import json
import math
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from pipeline.io import storage, tables
from pipeline.state.folder import SUFFIX, StateFolder

Row = tuple[Any, ...]  # a shard, then the other COLUMNS
Fields = dict[str, Any] | None  # of one column's record

COLUMNS = ("shard", "indexed", "published")
_BASE, _CHANGES = "manifest" + SUFFIX, "manifest-changes" + SUFFIX
_CHANGES_A_ROOT = 8  # times the square root of the base's rows, which balances the cost of writing each


class ManifestFiles:
    """Remembers the base that it last read or wrote."""

    def __init__(self) -> None:
        self._note: dict[str, Any] = {}
        self._base: dict[str, tuple[int, Row]] = {}
        self._versions: dict[str, str | None] = {}

    def are_current(self, state: StateFolder) -> bool:
        """Whether nothing has been written since they were read."""
        return self._versions == _versions(state)

    def read(self, state: StateFolder, kinds: Sequence[Callable[..., Any]]) -> tuple[dict[str, Any], list[Row]]:
        """The note and the rows. The changes are read first, so a base that does not fit them is newer."""
        self._versions = _versions(state)
        changes, base = _read(state.path(_CHANGES)), _read(state.path(_BASE))
        if base is None:
            return {}, []
        note, rows = tables.note_of(base.schema), _decoded(base, kinds)
        base_id = note.pop("id", None)  # before format version 3 there was none, and no changes
        if base_id and changes is None:  # they are lost, so any output file may be newer than its record
            return note, [(shard, indexed, None) for shard, indexed, _ in rows]
        if base_id:
            self._remember(note | {"id": base_id}, rows)
        if changes is not None and (told := tables.note_of(changes.schema))["base"] == base_id:
            rows += _decoded(changes, kinds)
            rows = [row for start, end in told["order"] for row in rows[start:end]]
        return note, rows

    def write(
        self, state: StateFolder, note: dict[str, Any], rows: Sequence[Row], fields: Callable[[Any], Fields]
    ) -> None:
        changed, order = self._compare(rows)
        most = _CHANGES_A_ROOT * math.isqrt(len(self._base))
        fits = self._note == note | {"id": self._note.get("id")} and len(changed) + len(order) <= most
        if fits and self._versions[_BASE] == _version(state.path(_BASE)):
            self._write_changes(state, _encoded(changed, fields), order)
        else:
            note = note | {"id": uuid.uuid4().hex}
            if not self._note and _version(state.path(_CHANGES)) is None:  # or a kill would look like their loss
                self._write_changes(state, _encoded([], fields), [])
            storage.write_bytes(state.path(_BASE), tables.to_parquet(_encoded(rows, fields), note))
            self._remember(note, rows)
            self._versions[_BASE] = _version(state.path(_BASE))

    def _write_changes(self, state: StateFolder, changed: pa.Table, order: list[list[int]]) -> None:
        note = {"base": self._note.get("id", ""), "order": order}
        storage.write_bytes(state.path(_CHANGES), tables.to_parquet(changed, note))

    def _remember(self, note: dict[str, Any], rows: Sequence[Row]) -> None:
        self._note = json.loads(json.dumps(note))
        self._base = {row[0].name: (number, row) for number, row in enumerate(rows)}

    def _compare(self, rows: Sequence[Row]) -> tuple[list[Row], list[list[int]]]:
        """The rows that the base lacks, and all rows as ranges of the base's followed by those."""
        changed: list[Row] = []
        order: list[list[int]] = []
        for row in rows:
            number, known = self._base.get(row[0].name, (0, None))
            if row != known:
                number = len(self._base) + len(changed)
                changed.append(row)
            if order and order[-1][1] == number:
                order[-1][1] += 1
            else:
                order.append([number, number + 1])
        return changed, order


def _version(uri: str) -> str | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return storage.describe(uri).version
    return None


def _versions(state: StateFolder) -> dict[str, str | None]:
    return {name: _version(state.path(name)) for name in (_CHANGES, _BASE)}


def _read(uri: str) -> pa.Table | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return tables.read_table(uri)
    return None


def _decoded(table: pa.Table, kinds: Sequence[Callable[..., Any]]) -> list[Row]:
    columns = [
        [fields and kind(**fields) for fields in json.loads(f"[{','.join(table[name].to_pylist())}]")]
        for name, kind in zip(COLUMNS, kinds, strict=True)
    ]
    return list(zip(*columns, strict=True))


def _encoded(rows: Sequence[Row], fields: Callable[[Any], Fields]) -> pa.Table:
    texts = {name: [json.dumps(fields(row[place])) for row in rows] for place, name in enumerate(COLUMNS)}
    return pa.table(texts, pa.schema((name, pa.large_string()) for name in COLUMNS))
