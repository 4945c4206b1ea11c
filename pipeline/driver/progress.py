"""What the user sees while a job runs: a live bar on a terminal, and plain lines elsewhere."""

import os
import sys
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, TextIO

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pipeline.io.terminal import escape_controls

_LINE_SECONDS = 15.0


@dataclass
class Stage:
    name: str
    total: int
    unit: str
    done: int = 0
    _first: tuple[float, int] | None = None  # the time and count of the first result, so rates leave out start-up

    def advance(self, count: int = 1) -> None:
        self.done += count
        if self._first is None and count:
            self._first = (time.monotonic(), self.done)

    def __str__(self) -> str:
        if not self.total:
            return f"{self.name}: working"
        text = f"{self.name}: {self.done:,}/{self.total:,} {self.unit}"
        if self._first is None:
            return f"{text}, starting"
        if self.done == self._first[1]:
            return text
        rate = (self.done - self._first[1]) / (time.monotonic() - self._first[0])
        left = timedelta(seconds=round(max(0, self.total - self.done) / rate))
        return f"{text}, {rate:,.1f}/s, {left} left"

    def __rich__(self) -> Table:
        row = Table.grid(padding=(0, 1))
        row.add_row(ProgressBar(self.total, self.done, width=24, pulse=not self.done), Text(str(self)))
        return row


def _own_stderr() -> TextIO:
    stderr: TextIO = sys.stderr
    if sys.__stderr__ is None or stderr is not sys.__stderr__:  # a notebook, or a caller's own redirection
        return stderr
    descriptor = os.dup(2)
    stream = os.fdopen(descriptor, "w", encoding=stderr.encoding, errors="backslashreplace", closefd=False)
    weakref.finalize(stream, os.close, descriptor)
    return stream


class Progress:
    """Writes to the standard error that it was made under, whatever is redirected later."""

    def __init__(self) -> None:
        stream = _own_stderr()
        plain: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False, "force_jupyter": False}
        self._console = Console(file=stream, force_terminal=stream.isatty(), soft_wrap=True, **plain)
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.current: Stage | None = None
        self._started = time.monotonic()
        self._unlogged: list[str] = []
        self._log: Callable[[str], object] = self._unlogged.append

    def timings(self) -> dict[str, float]:
        return self.seconds | {"total": time.monotonic() - self._started}

    def say(self, message: str) -> None:
        self._console.print(escape_controls(message))
        self.note(message)

    def note(self, message: str) -> None:
        """For the log alone."""
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        self._log("".join(f"{now} mmpipe: {line}\n" for line in escape_controls(message).splitlines()))

    @contextmanager
    def noting_in(self, log: Callable[[str], object]) -> Iterator[None]:
        """The log begins with what was said while there was none."""
        log("".join(self._unlogged))
        self._log = log
        try:
            yield
        finally:
            self._log = self._unlogged.append

    @contextmanager
    def stage(self, name: str, total: int = 0, unit: str = "") -> Iterator[Stage]:
        stage, started = Stage(name, total, unit), time.monotonic()
        with self.showing(stage):
            yield stage
        self.finished(stage, time.monotonic() - started)

    def showing(self, stage: Stage) -> AbstractContextManager[Any]:
        self.current = stage
        return self._bar(stage) if self._console.is_terminal else self._lines(stage)

    def finished(self, stage: Stage, seconds: float) -> None:
        self.seconds[stage.name] += seconds
        if stage.total:
            self.say(f"{stage.name}: {stage.done:,} {stage.unit} in {seconds:.1f} s")

    def _bar(self, stage: Stage) -> Live:
        return Live(stage, console=self._console, transient=True, redirect_stdout=False, redirect_stderr=False)

    @contextmanager
    def _lines(self, stage: Stage) -> Iterator[None]:
        ended = threading.Event()

        def tick() -> None:
            while not ended.wait(_LINE_SECONDS):
                self.say(str(stage))

        threading.Thread(target=tick, name="mmpipe-progress", daemon=True).start()
        try:
            yield
        finally:
            ended.set()
