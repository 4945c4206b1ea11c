"""A shard's table of requests: for each task, each attempt and each sample, one for every row.

A request with no `task` is waiting for answers. One with neither a `key` nor an `error` is skipped.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.io.schemas import ANSWERS, REQUESTS
from pipeline.planning.resolved import ResolvedJob
from pipeline.stages.task_requests import TaskRequests
from pipeline.tasks.attempts import need_retry, outcomes_of, were_skipped
from pipeline.tasks.cascade import Calibration, draws_of
from pipeline.tasks.columns import by_task, slots, task_columns
from pipeline.tasks.earlier import EarlierAnswers, Known

_BATCH_ROWS = 8192


def build_requests(
    rows: pa.Table,
    resolved: ResolvedJob,
    before: pa.Table | None = None,
    answers: pa.Table | None = None,
    calibrations: Mapping[str, Calibration] | None = None,
) -> pa.Table:
    """With `before`, an earlier table of these rows' requests, only those that were waiting are made."""
    builder = _Builder(rows, resolved, ANSWERS.empty_table() if answers is None else answers, calibrations or {})
    earlier = {} if before is None else by_task(resolved.settings["tasks"], before)
    for name in resolved.needs:
        builder.build(name, earlier.get(name))
    return pa.concat_tables([REQUESTS.empty_table(), *(builder.built[name] for name in resolved.tasks)])


def count_requests(rows: pa.Table, requests: pa.Table, resolved: ResolvedJob) -> dict[str, Any]:
    """The fields of Indexed that describe this table."""
    failed, counts = pc.is_valid(rows["error"]).to_numpy(), {}
    for name, own in by_task(resolved.settings["tasks"], requests).items():
        config = resolved.job.tasks[name]
        shape = len(resolved.askers(name)), config.n, len(rows)
        decided, asked, refused = (pc.is_valid(own[key]).to_numpy().reshape(shape) for key in ("task", "key", "error"))
        failed = failed | refused[-1 if config.cascade else 0].any(axis=0)
        skipped = decided & ~asked & ~refused
        counts[name] = {"skipped": int(skipped[0].all(axis=0).sum())}
        if config.retry:
            counts[name]["retried"] = int(asked[1:].sum())
        if config.cascade:
            counts[name] |= {"cheap": int((asked[0] & skipped[1]).sum()), "escalated": int(asked[1].sum())}
    return {
        "requests": len(requests) - requests["key"].null_count,
        "rows_failed": int(failed.sum()),
        "waiting": requests["task"].null_count,
        "tasks": {name: own for name, own in counts.items() if any(own.values())},
    }


class _Builder:
    def __init__(
        self, rows: pa.Table, resolved: ResolvedJob, answers: pa.Table, calibrations: Mapping[str, Calibration]
    ) -> None:
        self._rows, self._resolved, self._answers, self._calibrations = rows, resolved, answers, calibrations
        self.built: dict[str, pa.Table] = {}
        self._known: dict[str, Known] = {}

    def build(self, name: str, before: pa.Table | None) -> None:
        size, count = len(self._rows), self._resolved.job.tasks[name].n
        blocks: list[pa.Table] = []
        for attempt, place in enumerate(self._resolved.askers(name)):
            model = self._resolved.models[place]
            maker = TaskRequests(model.tasks[name], model, attempt)
            for sample in range(count):
                if before is None and not attempt:
                    blocks.append(self._make(maker, sample, None))
                    continue
                block = self._unasked(None) if before is None else before.slice(len(blocks) * size, size)
                wanted = waiting = pc.is_null(block["task"]).to_numpy()
                if waiting.any():
                    if attempt:
                        again, known = self._asks_again(name, outcomes_of(blocks[-count], self._answers))
                        wanted, waiting = waiting & known & again, waiting & known
                    made = self._make(maker, sample, np.flatnonzero(wanted))
                    places = np.where(wanted, 2 * size + wanted.cumsum() - 1, waiting * size + np.arange(size))
                    block = pa.concat_tables([block, self._unasked(name), made]).take(places)
                blocks.append(block)
        self.built[name] = pa.concat_tables(blocks)

    def _make(self, maker: TaskRequests, sample: int, positions: np.ndarray | None) -> pa.Table:
        """For the rows at these positions, or for all."""
        rows = self._rows if positions is None else self._rows.take(positions)
        numbers = range(len(rows)) if positions is None else positions.tolist()
        parts = [REQUESTS.empty_table()]
        for start in range(0, len(rows), _BATCH_ROWS):
            batch = numbers[start : start + _BATCH_ROWS]
            earlier = (EarlierAnswers(self._resolved.tasks, self._known_of, row) for row in batch)
            parts.append(maker.build(rows.slice(start, _BATCH_ROWS), sample, earlier))
        return pa.concat_tables(parts)

    def _unasked(self, task: str | None) -> pa.Table:
        """Every row skipped or, with no task, waiting."""
        size = len(self._rows)
        known = {"task": pa.repeat(pa.scalar(task, pa.string()), size), "place": self._rows["place"]}
        return pa.table([known.get(field.name, pa.nulls(size, field.type)) for field in REQUESTS], REQUESTS)

    def _asks_again(self, name: str, last: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """After these outcomes: whether each row has another attempt, and whether that is known yet."""
        config, settled, skipped = self._resolved.job.tasks[name], last["settled"].to_numpy(), were_skipped(last)
        if not config.cascade:
            return need_retry(last), settled
        calibration = self._calibrations.get(name, Calibration())
        again, known = calibration.escalates(last, draws_of(self._rows["row_id"], config.seed))
        return again & ~skipped, (known & settled) | skipped

    def _known_of(self, name: str) -> Known | None:
        if name in self.built and name not in self._known:
            task, outcomes = self._resolved.settings["tasks"][name], outcomes_of(self.built[name], self._answers)
            values, infos = (column.to_pylist(maps_as_pydicts="lossy") for column in task_columns(task, outcomes))
            settled = outcomes["settled"].to_numpy().reshape(slots(task), len(self._rows)).all(axis=0)
            self._known[name] = Known(values, infos, settled.tolist())
        return self._known.get(name)
