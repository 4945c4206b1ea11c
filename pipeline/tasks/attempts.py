"""A row's attempts at one task: the first, then those of `retry`, or the large model's in a cascade.

A table of outcomes has a row for each request, with the columns of a stored answer, its `transform` and two more:
`asked` says that the request has a key, and `settled` that it has its answer or error, or is skipped.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.io import tables
from pipeline.tasks.earlier import SKIPPED
from pipeline.tasks.task import Settings

_RETRIED_ERRORS = pa.array(["invalid_answer", "unfinished_thought"])
_LEAST_LOOP = 40  # characters


def samples(task: Settings) -> int:
    return task.get("n", 1)


def attempts(task: Settings) -> int:
    return 1 + len(task.get("retry", ())) + bool(task.get("cascade"))


def outcomes_of(requests: pa.Table, answers: pa.Table) -> pa.Table:
    found = answers.take(pc.index_in(requests["key"], tables.whole(answers["key"]), skip_nulls=True))
    error, asked = tables.first_valid(requests["error"], found["error"]), pc.is_valid(requests["key"])
    skipped = pc.and_(pc.is_valid(requests["task"]), pc.and_not(pc.is_null(error), asked))
    found = tables.with_column(found, "error", error)
    found = tables.with_column(found, "finish_reason", pc.if_else(skipped, SKIPPED, found["finish_reason"]))
    settled = pc.or_(skipped, pc.or_(pc.is_valid(error), pc.is_valid(found["key"])))
    if "transform" in requests.column_names:  # format 1 has none
        found = tables.with_column(found, "transform", requests["transform"])
    return found.append_column("asked", asked).append_column("settled", settled)


def were_skipped(outcomes: pa.Table) -> np.ndarray:
    return pc.equal(outcomes["finish_reason"], SKIPPED).fill_null(False).to_numpy()


def last_attempts(task: Settings, outcomes: pa.Table) -> pa.Table:
    """Of a task's outcomes, attempt by attempt, each row's last. It gains `attempt`, counted from 0."""
    count = attempts(task)
    size = len(outcomes) // count
    last = (~were_skipped(outcomes.slice(size)).reshape(count - 1, size)).sum(axis=0)
    outcomes = outcomes.take(last * size + np.arange(size)) if count > 1 else outcomes
    return tables.with_column(outcomes, "attempt", last)


def need_retry(outcomes: pa.Table) -> np.ndarray:
    cut = pc.equal(outcomes["finish_reason"], "length").fill_null(False)
    failed = pc.is_in(pc.struct_field(outcomes["error"], "code"), _RETRIED_ERRORS)
    loops = np.array([bool(text) and has_looped(text) for text in outcomes["text"].to_pylist()], bool)
    return pc.or_(cut, failed).to_numpy() | loops


def has_looped(text: str) -> bool:
    """Whether its first, middle or last half is one phrase over and over. A rule of dashes is no phrase."""
    size = len(text) // 2
    for start in (0, size // 2, len(text) - size) if size >= _LEAST_LOOP else ():
        half = text[start : start + size]
        period = half.find(half[: size // 2], 1)
        if period > 0 and half[period:] == half[:-period] and any(map(str.isalnum, half[:period])):
            return True
    return False
