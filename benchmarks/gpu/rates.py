"""From the times of a side's answers to its steady rate."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from benchmarks.gpu.trial import Line, Trial
from benchmarks.gpu.workloads import Workload

Item = TypeVar("Item")

# Of long answers. A batch's end is known only to within a step, which can be a twentieth of its time.
LEAST_BATCHES = 4


def steady(answered: Sequence[float], workload: Workload, tail: int) -> Line:
    """Pictures a second, without the last `tail` answers, which come from a batch that is not full."""
    times = np.sort(answered)
    count, each = len(times), len(workload.questions)
    if too_short := count - tail < count // 5:
        tail = count // 5
    last = count - max(tail, count // 20, 1)
    if workload.tokens > 1 and (cycles := _whole_cycles(times, last)):
        first, last = cycles
        seconds_each = (times[last] - times[first]) / (last - first)
    else:
        first = count // 7
        # A backlog from the start may speed up the earlier half.
        seconds_each = max(_slope(times[first : last + 1]), _slope(times[(first + last) // 2 : last + 1]))
    if workload.tokens > 1:
        too_short |= count < LEAST_BATCHES * tail
    return {
        "rate": round(float(1 / seconds_each / each), 2),
        "too_short": bool(too_short or times[last] - times[first] < 1),
        "window": [first // each, last // each],
        "window_seconds": round(float(times[last] - times[first]), 1),
        "answers_each_second": np.bincount((times - times[0]).astype(int)).tolist(),
    }


def steady_with_tower(
    times: np.ndarray, ahead: np.ndarray, workload: Workload, tail: int, tower_rate: float | None
) -> Line:
    """For mmpipe, whose tower works in bursts on the same card. `ahead` is its lead at each answer, in pictures.

    Each answer is moved to the time at which it would have come, had the tower kept no lead.
    """
    moved = times - (ahead / tower_rate if tower_rate else 0)
    return steady(moved, workload, tail) | {
        "tower_rate": tower_rate,
        "ahead_each_second": np.interp(np.arange(times[0], times[-1]), times, ahead).round().tolist(),
        "answers_each_second": np.bincount((times - times[0]).astype(int)).tolist(),
    }


def _slope(times: np.ndarray) -> float:
    """A fitted line does not mind that a step delivers many answers at once."""
    return np.polyfit(np.arange(len(times)), times - times[0], 1)[0]


def _whole_cycles(times: np.ndarray, last: int) -> tuple[int, int] | None:
    """Long answers of one length end a batch at a time, so the window must run from one pause to another."""
    pauses = np.diff(times, prepend=-np.inf)[: last + 1]
    after = np.flatnonzero(pauses >= pauses[np.isfinite(pauses)].max() / 2)
    return (int(after[0]), int(after[-1])) if after[-1] - after[0] >= last / 3 else None


class Tally:
    """One workload on a peer: what was sent, what came back, and when."""

    def __init__(self, trial: Trial, workload: Workload) -> None:
        self._workload, self._seconds, self._batch = workload, trial.seconds, trial.batch(workload)
        self.began = time.time()
        self.sent = self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0
        self.times: list[float] = []

    def on_the_clock(self, pictures: Iterable[Sequence[Item]]) -> Iterator[Item]:
        """Each picture's requests, until the time is up and enough batches are under way."""
        for requests in pictures:
            enough = self.sent >= LEAST_BATCHES * self._batch
            if enough and self.times and time.time() - self.times[0] > self._seconds:
                return
            for request in requests:
                self.sent += 1
                yield request

    def add(self, prompt: int, generated: int, cached: int = 0, at: float | None = None) -> None:
        if not 1 <= generated <= self._workload.tokens:
            raise RuntimeError(f"An answer has {generated} tokens, where up to {self._workload.tokens} were asked for.")
        self.times.append(at or time.time())
        self._prompt_tokens += prompt
        self._cached_tokens += cached
        self._generated_tokens += generated

    def line(self) -> Line:
        if len(self.times) != self.sent:
            raise RuntimeError(f"{len(self.times)} of {self.sent} requests were answered.")
        return {
            "workload": self._workload.name,
            **steady(self.times, self._workload, self._batch),
            "pictures": self.sent // len(self._workload.questions),
            "answers": self.sent,
            "work_seconds": round(max(self.times) - self.began, 1),
            "prompt_tokens": self._prompt_tokens,
            "prompt_tokens_computed": self._prompt_tokens - self._cached_tokens,
            "generated_tokens": self._generated_tokens,
        }
