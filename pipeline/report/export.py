"""What every format of `export` shares: which rows go out, and where they may be written."""

import mmap
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.names import find_column, require_column
from pipeline.errors import ConfigError, RowError, require
from pipeline.io import storage
from pipeline.report.rows import column_values, count_skipped
from pipeline.report.status import Settled, Snapshot
from pipeline.tasks.earlier import EarlierAnswers, Known, SkipRow
from pipeline.tasks.order import check_choices, check_reads
from pipeline.tasks.prompts import TASKS, WHOLE_ROW, Condition

_IN_MEMORY_BYTES = 128 << 20
_BATCH_ROWS = 1024


class Selection:
    """An output's settled rows that meet a condition. Every other row is counted."""

    def __init__(self, uri: str, where: str | None) -> None:
        self._condition = None if where is None else Condition("--where", where)
        self.snapshot = Snapshot(uri)
        require(bool(self.snapshot.shards), "The job has indexed no rows yet, so there is nothing to export.")
        self._counts = Counter(answered=0, failed=0)
        if self._condition:
            self._counts.update(left_out=0, undecided=0)
        self._problem: str | None = None  # why the condition could not be worked out for a row

    def parts(self, task: str | None = None) -> Iterator[Settled]:
        """In input order. None is empty. Rows are counted by this task, or else by all."""
        for settled in self.snapshot.settled(self.snapshot.shards):
            if self._condition:
                kept = np.array(list(self._judge(self._condition, settled)), bool)
                settled = replace(settled, rows=settled.rows.filter(pa.array(kept)), positions=settled.positions[kept])
            errors = pc.struct_field(settled.rows[f"{task}_info"], "error") if task else settled.rows["error"]
            skipped = count_skipped(settled.rows, [task] if task else list(self.snapshot.tasks))
            self._counts.update(answered=errors.null_count - skipped, failed=len(errors) - errors.null_count)
            self._counts.update({"skipped": skipped} if skipped else {})
            if len(settled.rows):
                yield settled
        if 0 < self._counts["undecided"] == self._counts.total():
            raise ConfigError(f"The condition cannot be worked out for any row. {self._problem}")

    def records(self, settled: Settled, names: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
        names = ["row_id", *(settled.rows.column_names if names is None else names)]
        for start in range(0, len(settled.rows), _BATCH_ROWS):
            few = replace(settled, rows=settled.rows.slice(start, _BATCH_ROWS))
            columns = [column_values(self.snapshot, few, name) for name in names]
            yield from (dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True))

    def counts(self, target: str) -> dict[str, Any]:
        """Once `parts` has been read to its end."""
        waiting = sum(shard.indexed.rows for shard in self.snapshot.shards) - self._counts.total()
        problem = {"problem": self._problem} if self._problem else {}
        return {"file": storage.redact(target), **self._counts, "waiting": waiting, **problem}

    def _judge(self, condition: Condition, settled: Settled) -> Iterator[bool]:
        known, tasks = settled.rows.column_names, self.snapshot.tasks
        found = {name: find_column(name, known) for name in sorted(condition.variables)}
        ours = {name for name, column in found.items() if column is None}
        for name in sorted(ours - {TASKS, WHOLE_ROW}):
            require_column(name, known, "--where", "the output")
        names = known if WHOLE_ROW in ours else list(filter(None, found.values()))
        choices = {name: task.get("choices") for name, task in tasks.items()}
        check_choices(condition, choices)
        if TASKS in ours:
            check_reads(condition, choices)
            names = [*names, *tasks, *(f"{name}_info" for name in tasks)]
        for row in self.records(settled, names):
            answers = {TASKS: EarlierAnswers(tasks, partial(_known, row), 0)} if TASKS in ours else {}
            try:
                holds = condition.holds(row | answers)
            except SkipRow:
                holds = False
            except RowError as error:
                self._counts["undecided"] += 1
                self._problem = self._problem or f"{row['row_id']}: {error}"
                yield False
                continue
            self._counts["left_out"] += not holds
            yield holds


def _known(row: dict[str, Any], task: str) -> Known:
    return Known([row[task]], [row[f"{task}_info"]], [True])


def check_target(snapshot: Snapshot, target: str, is_folder: bool = False) -> None:
    inside = (target + "/").removeprefix(snapshot.state.output + "/")
    if inside != target + "/" and not inside.startswith("_"):
        raise ConfigError(
            "A file in the job's output would be read as Parquet: choose another folder, or a name that starts with _."
        )
    for shard in (entry.shard for entry in snapshot.manifest.entries.values()):
        files = [storage.join(shard.uri, member["name"]) for member in shard.detail.get("members", ())] or [shard.uri]
        if target in files:
            raise ConfigError(f"{storage.redact(target)} is the job's input: choose another file.")
        if is_folder and target in (file.rpartition("/")[0] for file in files):
            raise ConfigError(f"{storage.redact(target)} holds the job's input: choose another folder.")


@contextmanager
def writing(target: str) -> Iterator[IO[bytes]]:
    """A local file, which takes the target's place whole once the block has ended well."""
    with tempfile.TemporaryFile() as file:
        yield file
        size = file.tell()
        file.seek(0)
        try:
            if size <= _IN_MEMORY_BYTES:
                storage.write_bytes(target, file.read())
            else:
                with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as mapped:
                    storage.write_bytes(target, mapped)  # type: ignore[arg-type]
        except OSError as error:
            raise ConfigError(f"{storage.redact(target)} cannot be written: {error.strerror or error}.") from None
