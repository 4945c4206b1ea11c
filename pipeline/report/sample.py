"""A repeatable random sample of the rows that have answers.

It is drawn from a few shards, also chosen at random, because each one must be opened again for its pictures.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.io.keys import hash_values
from pipeline.io.schemas import USER_PREFIX
from pipeline.report.rows import has_answer
from pipeline.report.shapes import Drawn, shapes_of
from pipeline.report.status import IndexedShard, Settled, Snapshot
from pipeline.report.thumbnails import RowMedia
from pipeline.state.manifest import decode_schema
from pipeline.tasks.columns import as_text

ROWS = 300
SHARDS = 24
_INPUT_COLUMNS = 6
_NOTES = {"length": "cut short", "skipped": "skipped"}  # by finish reason


@dataclass(frozen=True)
class ShownAnswer:
    task: str
    text: str | None
    error: str | None
    probability: float | None  # of the winning choice
    note: str | None  # why the text is short or missing


@dataclass(frozen=True)
class SampleRow:
    row_id: str
    media: RowMedia
    answers: list[ShownAnswer]
    inputs: dict[str, str]  # the row's own prompt and columns
    shapes: list[Drawn]  # on its one picture


@dataclass(frozen=True)
class _Candidates:
    origin: IndexedShard
    rows: pa.Table
    positions: np.ndarray  # in the shard's index
    draws: np.ndarray  # the sample is the rows with the lowest


class Sampler:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._shards: dict[int, _Candidates] = {}  # by the shard's own draw
        self.shards_with_answers = 0

    def add(self, settled: Settled) -> None:
        by_task = [has_answer(settled.rows[f"{task}_info"]) for task in self._snapshot.tasks]
        answered = reduce(pc.or_, by_task or [pc.is_null(settled.rows["error"])])
        rows = np.flatnonzero(answered.to_numpy())
        if not len(rows):
            return
        self.shards_with_answers += 1
        seed = int(hash_values(settled.origin.shard.name), 16)
        draws = np.random.default_rng(seed).random(settled.origin.indexed.rows)[settled.positions]
        rows = rows[np.argsort(draws[rows])[:ROWS]]
        self._shards[seed] = _Candidates(settled.origin, settled.rows.take(rows), settled.positions[rows], draws[rows])
        if len(self._shards) > SHARDS:
            del self._shards[max(self._shards)]

    def rows(self) -> list[SampleRow]:
        shards = {shard.origin.shard.name: shard for shard in self._shards.values()}
        if not shards:
            return []
        highest = np.sort(np.concatenate([shard.draws for shard in shards.values()]))[:ROWS][-1]

        def read(origin: IndexedShard) -> list[tuple[float, SampleRow]] | None:
            shard = shards[origin.shard.name]
            count = int((shard.draws <= highest).sum())
            index = self._snapshot.read_index(origin.indexed.scan_id, _index_columns(origin))
            if index is None or len(index) != origin.indexed.rows:
                return None
            pairs = zip(shard.rows[:count].to_pylist(), _records(index.take(shard.positions[:count])), strict=True)
            return [(shard.draws[at], self._describe(origin, *pair)) for at, pair in enumerate(pairs)]

        drawn = self._snapshot.each(read, [shard.origin for shard in shards.values()])
        return [row for _, row in sorted((pair for pairs in drawn for pair in pairs), key=lambda pair: pair[0])]

    def _describe(self, origin: IndexedShard, row: dict[str, Any], scanned: dict[str, Any]) -> SampleRow:
        inputs = {}
        if scanned["messages"] and any(task.get("prompt") is None for task in self._snapshot.tasks.values()):
            inputs["prompt"] = "".join(part.get("text", "") for part in json.loads(scanned["messages"])[-1]["content"])
        for name, value in scanned.items():
            if name.startswith(USER_PREFIX) and value not in (None, "", row["source"]):
                inputs[name.removeprefix(USER_PREFIX)] = str(value)
        answers = [
            _answer(task, as_text(row.get(task, "(vectors)")), row[f"{task}_info"]) for task in self._snapshot.tasks
        ]
        media = RowMedia.of(origin, scanned)
        return SampleRow(row["row_id"], media, answers, inputs, shapes_of(self._snapshot.tasks, row, media.infos))


def _index_columns(shard: IndexedShard) -> list[str]:
    """With the user's first few plain columns, text before numbers."""
    fields = decode_schema(shard.indexed.columns)
    texts = [field.name for field in fields if field.type in (pa.string(), pa.large_string())]
    numbers = [field.name for field in fields if pa.types.is_integer(field.type) or pa.types.is_floating(field.type)]
    return ["place", "media", "messages", *(USER_PREFIX + name for name in [*texts, *numbers][:_INPUT_COLUMNS])]


def _records(rows: pa.Table) -> list[dict[str, Any]]:
    """Parquet does not check that text is UTF-8, so a column that is not is left out."""
    columns = {}
    for name in rows.column_names:
        with suppress(UnicodeDecodeError):
            columns[name] = rows[name].to_pylist()
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _answer(task: str, text: str | None, info: dict[str, Any]) -> ShownAnswer:
    probability = dict(info.get("probabilities") or ()).get(text)
    return ShownAnswer(
        task, text, info["error"] and info["error"]["message"], probability, _NOTES.get(info["finish_reason"])
    )
