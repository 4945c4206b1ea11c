"""Everything that the page shows, gathered from an output in bounded memory."""

import json
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.io import storage
from pipeline.report.distributions import Bar, TaskFigures
from pipeline.report.duplicates import Duplicates, find_duplicates
from pipeline.report.rows import count_skipped
from pipeline.report.sample import Sampler, SampleRow
from pipeline.report.status import FAILURE_COLUMNS, Snapshot, Status
from pipeline.report.thumbnails import Thumbnails, make_thumbnails
from pipeline.stages import output

PICTURES_A_ROW = 4
_EXAMPLES = 3


@dataclass(frozen=True)
class Figures:
    status: Status
    rows_skipped: int  # by every task; the status counts them as answered
    error_examples: dict[str, list[dict[str, Any]]]  # rows by code
    shards_failed: dict[str, str]  # name to reason
    last_run: dict[str, Any] | None  # the summary of the last run that ended
    tasks: list[TaskFigures]
    duplicates: Duplicates
    sample: list[SampleRow]
    shards_with_answers: int
    thumbnails: Thumbnails

    @property
    def stages(self) -> list[Bar]:
        """The last run's seconds, which add up to its total."""
        seconds = dict(self.last_run["seconds"]) if self.last_run else {}
        if rest := max(0, round(seconds.pop("total", 0) - sum(seconds.values()), 2)):
            seconds["other"] = rest
        return [Bar(name, value) for name, value in seconds.items()]


def gather_figures(snapshot: Snapshot) -> Figures:
    status = snapshot.status()
    tasks = [TaskFigures(name, settings) for name, settings in snapshot.tasks.items()]
    sampler, skipped = Sampler(snapshot), 0
    examples: dict[str, list[dict[str, Any]]] = {}
    readable = [task.name for task in tasks if task.generates]
    columns = [*FAILURE_COLUMNS, *readable, *(f"{name}_info" for name in snapshot.tasks)]
    if any(task.get("coordinates", {}).get("frame") == "stored" for task in snapshot.tasks.values()):
        columns.append("media_info")
    for settled in snapshot.settled(snapshot.shards, columns):
        _add_examples(examples, status.count(settled.rows))
        skipped += count_skipped(settled.rows, list(snapshot.tasks))
        sampler.add(settled)
        for task in tasks:
            task.add(settled.rows)

    duplicates, sample = find_duplicates(snapshot), sampler.rows()
    shown = {cluster.key for cluster in duplicates.clusters}
    shown |= {info.key for row in sample for info in row.media.infos[:PICTURES_A_ROW]}
    holders = [cluster.media for cluster in duplicates.clusters] + [row.media for row in sample]
    thumbnails = make_thumbnails(snapshot, holders, shown)
    sample.sort(key=lambda row: not any(info.key in thumbnails.pictures for info in row.media.infos))

    last_run = read_summary(snapshot)
    unindexed = {name for name, entry in snapshot.manifest.entries.items() if not entry.indexed}
    failed = {name: why for name, why in (last_run or {}).get("shards_failed", {}).items() if name in unindexed}
    failed |= {shard.shard.name: shard.indexed.damage for shard in snapshot.shards if shard.indexed.damage}
    return Figures(
        status, skipped, examples, failed, last_run, tasks, duplicates, sample, sampler.shards_with_answers, thumbnails
    )


def _add_examples(examples: dict[str, list[dict[str, Any]]], failed: pa.Table) -> None:
    codes = pc.struct_field(failed["error"], "code")
    for code in pc.unique(codes).to_pylist():
        own = examples.setdefault(code, [])
        if len(own) < _EXAMPLES:
            own += failed.filter(pc.equal(codes, code))[: _EXAMPLES - len(own)].to_pylist()


def read_summary(snapshot: Snapshot) -> dict[str, Any] | None:
    try:
        return json.loads(storage.read_bytes(storage.join(snapshot.state.output, output.SUMMARY)))
    except (FileNotFoundError, ValueError):
        return None
