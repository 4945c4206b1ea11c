"""What the engines of one run must remember across their own deaths."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable
from typing import Any

from pipeline.planning.resolved import ResolvedJob


class Ledger:
    def __init__(self) -> None:
        self._unfinished: Counter[str] = Counter()
        self._answered = False
        self._set_aside = 0
        self._stopping = False
        self._beats: dict[str, float] = {}  # when each engine was last heard of
        self._resolved_jobs: dict[str, ResolvedJob] = {}

    def call(self, method: str, *arguments: object) -> Awaitable[Any]:
        """For an engine in the same process, where a Ray actor's reply would stand."""
        return asyncio.sleep(0, getattr(self, method)(*arguments))

    def begin_run(self, run: str, resolved: ResolvedJob) -> None:
        self._resolved_jobs = {run: resolved}

    def resolved(self, run: str) -> ResolvedJob:
        return self._resolved_jobs[run]

    def begin(self, name: str) -> int:
        """Returns how many engines began this work before and never ended it."""
        self._unfinished[name] += 1
        return self._unfinished[name] - 1

    def end(self, name: str) -> None:
        del self._unfinished[name]

    def set_aside(self) -> int:
        """Counts a request that kills engines. Returns how many there were, or 0 once any was answered."""
        self._set_aside += 1
        return 0 if self._answered else self._set_aside

    def beat(self, engine: str, answered: bool) -> bool:
        """Returns whether the run is stopping."""
        self._beats[engine] = time.monotonic()
        self._answered |= answered
        return self._stopping

    def leave(self, engine: str) -> None:
        self._beats.pop(engine, None)

    def stop(self, seconds: float) -> int:
        """Returns how many engines have yet to store their answers and leave. One silent for that long is dead."""
        self._stopping = True
        return sum(time.monotonic() - beat < seconds for beat in self._beats.values())
