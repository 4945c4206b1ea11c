"""An output's tasks and rows, as the report, `evaluate` and `export` take them."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.job import Job
from pipeline.config.jobfile import load_job
from pipeline.errors import ConfigError, require
from pipeline.report.status import Settled, Snapshot
from pipeline.sources.labels import LABELS
from pipeline.state.manifest import decode_schema
from pipeline.tasks.attempts import samples
from pipeline.tasks.earlier import SKIPPED
from pipeline.tasks.kinds import kind_of
from pipeline.tasks.labels import labelled_values


def choose_task(snapshot: Snapshot, task: str | None, how: str = "--task") -> str:
    """The named task, or the only one."""
    names = list(snapshot.tasks)
    if not names:
        raise ConfigError("The job has no tasks, so its output holds no answers.")
    if task is None and len(names) == 1:
        return names[0]
    if task is None or task not in names:
        problem = "several tasks" if task is None else f"no task {task!r}"
        raise ConfigError(f"The job has {problem}: pass {how} with one of {', '.join(names)}.")
    return task


def require_one_answer(snapshot: Snapshot, task: str, verb: str) -> None:
    single = kind_of(settings := snapshot.tasks[task]).generates and samples(settings) == 1
    require(single, f"Task {task!r} has no single text answer for each row, so it cannot be {verb}.")


def reading_job(snapshot: Snapshot) -> Job:
    """Enough of the job to read its input again."""
    return load_job({name: snapshot.manifest.source.get(name, {}) for name in ("input", "media", "dedupe")})


def was_skipped(info: Mapping[str, Any]) -> bool:
    return info["finish_reason"] == SKIPPED


def has_answer(infos: pa.ChunkedArray) -> pa.ChunkedArray:
    """For each row of a task's NAME_info, whether it neither failed nor was skipped."""
    return pc.and_not(pc.is_null(pc.struct_field(infos, "error")), _are_skipped(infos))


def count_skipped(rows: pa.Table, tasks: Sequence[str]) -> int:
    """The rows that all of these tasks skipped."""
    by_task = [_are_skipped(rows[f"{task}_info"]) for task in tasks]
    return pc.sum(reduce(pc.and_, by_task), min_count=0).as_py() if tasks else 0


def _are_skipped(infos: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.equal(pc.struct_field(infos, "finish_reason"), SKIPPED).fill_null(False)


def input_names(snapshot: Snapshot, settled: Settled) -> dict[str, str]:
    """The input's own name for each of its columns, by the name in the output. `settled` has every column."""
    end = settled.rows.column_names.index("media_keys")
    return dict(zip(settled.rows.column_names[end - len(snapshot.columns) : end], snapshot.columns.names, strict=True))


def column_values(snapshot: Snapshot, settled: Settled, name: str) -> list[Any]:
    """Maps become dictionaries, and class labels know their names. `settled` has every column."""
    own, stored = input_names(snapshot, settled).get(name), decode_schema(settled.origin.indexed.columns)
    try:
        if own in stored.names and LABELS in (stored.field(own).metadata or {}):
            return labelled_values(stored.field(own), settled.rows[name])
        return settled.rows[name].to_pylist(maps_as_pydicts="strict")
    except (ValueError, KeyError, OverflowError) as error:
        raise ConfigError(f"The column {name!r} of {settled.origin.shard.name} cannot be read: {error}.") from None
