"""An output as it stands, finished or not. Reads without Ray, and takes no lease."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import ConfigError
from pipeline.io import storage, tables
from pipeline.records import Shard
from pipeline.stages import output
from pipeline.stages.news import FAILURE_COLUMNS as FAILURE_COLUMNS
from pipeline.state.answers import AnswerStore
from pipeline.state.lease import live_holder
from pipeline.state.manifest import Entry, Indexed, open_output
from pipeline.state.runs import RunRecord, read_runs

Result = TypeVar("Result")

RUNS_SHOWN = 10
_LOOK_UP_KEYS = 500_000  # a look-up may read the whole answer store, so shards share one
_REMOTE_READS = 8


@dataclass(frozen=True)
class IndexedShard:
    shard: Shard
    indexed: Indexed
    rows_failed: int | None  # in its output file; None until that is published


@dataclass(frozen=True)
class Settled:
    """The rows of one shard whose every task has its answer or error, as the output holds them."""

    origin: IndexedShard
    rows: pa.Table
    positions: np.ndarray  # of each row in the shard's index


class Snapshot:
    """An output's manifest at one moment, and the rows behind it."""

    def __init__(self, uri: str) -> None:
        self.state, self.manifest = open_output(uri)
        entries = list(self.manifest.entries.values())
        self.tasks: dict[str, dict[str, Any]] = self.manifest.settings.get("tasks", {})
        self.columns = output.unified_columns(entries)
        self._layouts = output.layouts(entries, self.columns)
        self._sizes = {name: file.size for name, file in storage.walk(self.state.output, lambda _: True, 1).items()}
        self.shards = [IndexedShard(e.shard, e.indexed, self._published_failures(e)) for e in entries if e.indexed]

    @property
    def model(self) -> str:
        return self.manifest.source.get("model", {}).get("name") or ""

    def status(self, runs: int = RUNS_SHOWN) -> "Status":
        """With so many of the last runs (0 for all), and no row counted as settled yet."""
        holder = live_holder(self.state)
        history = read_runs(self.state, runs or None)
        for run in [run for run in history if run.outcome == "running"][bool(holder) :]:
            run.outcome, run.reason = "killed", "It ended without a word, as when its machine is taken away."
        last = next((run.outcome for run in history if run.outcome != "refused"), None)
        shards = len(self.manifest.entries)
        published = sum(shard.rows_failed is not None for shard in self.shards)
        finished = output.SUCCESS in self._sizes and published == shards
        name = "running" if holder else "finished" if finished else "unfinished"
        if name == "unfinished" and last in ("failed", "stopped"):
            name = last
        rows = sum(shard.indexed.rows for shard in self.shards)
        return Status(name, holder["progress"] if holder else None, shards, published, rows, runs=history)

    def read_index(self, name: str, columns: Sequence[str]) -> pa.Table | None:
        """None if a live run has dropped the table since the manifest was saved."""
        with suppress(FileNotFoundError):
            return tables.read_table(self.state.index_file(name), columns)
        return None

    def each(self, read: Callable[[IndexedShard], Result | None], shards: Sequence[IndexedShard]) -> Iterator[Result]:
        """What `read` finds in each shard, in order, with few shards in memory at once."""
        step = 1 if storage.is_local(self.state.output) else _REMOTE_READS
        for start in range(0, len(shards), step):
            few = shards[start : start + step]
            results = tables.in_threads(read, few) if len(few) > 1 else [read(few[0])]
            yield from (result for result in results if result is not None)

    def settled(self, shards: Sequence[IndexedShard], columns: Sequence[str] | None = None) -> Iterator[Settled]:
        """From a shard's output file, or else from its index and the answers stored so far."""
        start = keys = 0
        for end, shard in enumerate(shards, 1):
            keys += shard.indexed.requests if shard.rows_failed is None else 0
            if keys >= _LOOK_UP_KEYS or end == len(shards):
                yield from self._settled_group(shards[start:end], columns)
                start, keys = end, 0

    def _settled_group(self, shards: Sequence[IndexedShard], columns: Sequence[str] | None) -> Iterator[Settled]:
        answers = self._answers([shard for shard in shards if shard.rows_failed is None])
        layout = output.OutputFormat(self.columns, self.manifest.settings)

        def read(shard: IndexedShard) -> Settled | None:
            with suppress(FileNotFoundError):  # a live run has removed the shard
                if shard.rows_failed is not None:
                    uri = storage.join(self.state.output, output.part_name(shard.shard.name))
                    rows = tables.read_table(uri, columns)
                    rewritten = len(rows) != shard.indexed.rows or not set(columns or ()) <= set(rows.column_names)
                    return None if rewritten else Settled(shard, rows, np.arange(len(rows)))
                if shard.shard.name in answers:
                    joined = layout.join(self.state, shard.indexed, answers[shard.shard.name])
                    rows = joined.table if columns is None else joined.table.select(columns)
                    settled = rows.filter(pa.array(joined.answered, pa.bool_()))
                    return Settled(shard, settled, np.flatnonzero(joined.answered))
            return None

        return self.each(read, shards)

    def _answers(self, shards: Sequence[IndexedShard]) -> dict[str, pa.Table]:
        """By shard name, a row for each request: its answer, or nulls."""

        def read(shard: IndexedShard) -> tuple[str, pa.Table] | None:
            requests = self.read_index(shard.indexed.asked_id, ["key"])
            return None if requests is None else (shard.shard.name, requests)

        requests = dict(self.each(read, shards))
        if not requests:
            return {}
        keys = pa.concat_tables(requests.values())["key"]
        answers = AnswerStore(self.state.answers).look_up(keys)
        found = answers.take(pc.index_in(keys, answers["key"].combine_chunks()))
        ends = np.cumsum([len(table) for table in requests.values()])
        return {name: found[end - len(own) : end] for (name, own), end in zip(requests.items(), ends, strict=True)}

    def _published_failures(self, entry: Entry) -> int | None:
        name, published = entry.shard.name, entry.published
        size = self._sizes.get(output.part_name(name))
        if size and published and published.layout == self._layouts[name] and published.size in (size, None):
            return published.rows_failed
        return None


@dataclass
class Status:
    state: str  # running, finished, failed, stopped (by a cap) or unfinished
    progress: str | None  # of the live run
    shards: int
    shards_published: int = 0
    rows: int = 0  # in the shards that are indexed
    rows_answered: int = 0
    rows_failed: int = 0
    errors: dict[str, int] = field(default_factory=dict)  # rows by code
    failed_rows: list[dict[str, Any]] = field(default_factory=list)  # the newest first
    runs: list[RunRecord] = field(default_factory=list)  # the newest first

    @property
    def rows_waiting(self) -> int:
        return self.rows - self.rows_answered - self.rows_failed

    def count(self, rows: pa.Table) -> pa.Table:
        """Count settled rows, and return those that failed."""
        failed = rows.select(FAILURE_COLUMNS).filter(pc.is_valid(rows["error"]))
        self.rows_failed += len(failed)
        self.rows_answered += len(rows) - len(failed)
        codes = Counter(pc.struct_field(failed["error"], "code").to_pylist())
        self.errors = dict((Counter(self.errors) + codes).most_common())
        return failed

    def as_dict(self) -> dict[str, Any]:
        return asdict(self, dict_factory=lambda items: {key: value for key, value in items if key != "failed_row_ids"})

    def __str__(self) -> str:
        waiting = self.rows_waiting
        refused = bool(self.runs) and self.runs[0].outcome == "refused"
        remark = self.progress or (refused and "but the last run was refused")
        lines = [
            f"State   {self.state}" + (f" ({remark})" if remark else ""),
            f"Shards  {self.shards_published:,} of {self.shards:,} published",
            f"Rows    {self.rows_answered:,} answered, {self.rows_failed:,} failed, {waiting:,} indexed and waiting",
        ]
        if self.errors:
            lines.append("Errors  " + ", ".join(f"{code} {count:,}" for code, count in self.errors.items()))
        lines += [f"  {row['source']} row {row['source_row']}: {row['error']['message']}" for row in self.failed_rows]
        if self.runs:
            lines += ["Runs", *map(_describe, self.runs)]
        return "\n".join(lines)


def _describe(run: RunRecord) -> str:
    started = datetime.fromisoformat(run.started)
    facts = [f"{run.rows_new:,} new, {run.rows_new_failed:,} failed, {run.rows_removed:,} removed"]
    if run.ended:
        facts.append(f"took {timedelta(seconds=round((datetime.fromisoformat(run.ended) - started).total_seconds()))}")
    if run.gpu_hours:
        facts.append(f"{run.gpu_hours:,.3f} GPU-hours" + ("" if run.cost is None else f" (cost {run.cost:,.2f})"))
    facts += filter(None, [run.model])
    line = f"  {started:%Y-%m-%d %H:%M} UTC  {run.id[:8]}  {run.outcome:8}  {'; '.join(facts)}"
    return f"{line}\n    {run.reason}" if run.reason else line


def read_status(uri: str, listed: int, export: str | None = None, runs: int = RUNS_SHOWN) -> Status:
    """Lists up to `listed` failed rows and `runs` runs (0 for all). `export` is a folder for the settled rows."""
    snapshot = Snapshot(uri)
    if export is not None and storage.absolute(export) == snapshot.state.output:
        raise ConfigError("--answers needs a folder of its own, not the job's output.")
    status, shards = snapshot.status(runs), snapshot.shards
    recent = pa.array([row_id for run in status.runs for row_id in run.failed_row_ids], pa.string())
    ranked: list[tuple[int, dict[str, Any]]] = []
    if export is None:  # a published file with no failure need not be read
        status.rows_answered = sum(shard.indexed.rows for shard in shards if shard.rows_failed == 0)
        shards = [shard for shard in shards if shard.rows_failed != 0]
    for settled in snapshot.settled(shards, FAILURE_COLUMNS if export is None else None):
        if export is not None:
            part = output.part_name(settled.origin.shard.name)
            storage.write_bytes(storage.join(export, part), tables.to_parquet(settled.rows))
        failed = status.count(settled.rows)
        # A failure that no record names is an old one, unless it has yet to be published.
        unnamed = -1 if settled.origin.rows_failed is None else len(recent)
        ranks = pc.index_in(failed["row_id"], recent).fill_null(unnamed).to_numpy()
        newest = np.argsort(ranks, kind="stable")[: listed or None]
        ranked += zip(ranks[newest], failed.take(newest).to_pylist(), strict=True)
        if listed:
            ranked = sorted(ranked, key=itemgetter(0))[:listed]
    status.failed_rows = [row for _, row in sorted(ranked, key=itemgetter(0))]
    return status
