"""Decoding in a child process, so that a file which crashes its decoder costs one row and not the worker.

It copies every picture between processes, so it is for work that has already lost a worker.
"""

from __future__ import annotations

import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from pipeline.errors import MmpipeError, RowError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_TRIES = 2  # the first child may have been killed from outside, or harmed by an earlier file
_START = "import sys; sys.path[:] = sys.argv[2:]; from pipeline.media.isolation import serve; serve(int(sys.argv[1]))"


class _Child:
    """Started on first use, and again after each death. It ends when its parent's end of the pipe closes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def call(self, *message: object) -> Any:
        with self._lock:
            for _ in range(_TRIES):
                pipe = self._running[1] if self._running else self._start()
                try:
                    pipe.send(message)
                    result = pipe.recv()
                except (EOFError, OSError):
                    status = self.stop()
                    continue
                if isinstance(result, Exception):
                    raise result
                return result
        if status == -signal.SIGKILL:
            raise RowError("decoder_crashed", "its decoder was killed, perhaps for lack of memory", transient=True)
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        raise RowError("decoder_crashed", f"it crashes its decoder ({how})")

    def stop(self) -> int:
        if self._running is None:
            return 0
        (process, pipe), self._running = self._running, None
        pipe.close()
        return process.wait()

    def _start(self) -> Connection:
        from multiprocessing.connection import Pipe

        ours, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path]
            self._running = subprocess.Popen(command, pass_fds=[theirs.fileno()]), ours
        try:
            ours.recv()
        except EOFError:  # no file is to blame
            raise MmpipeError(f"A process for decoding could not start (exit status {self.stop()}).") from None
        return ours


_child: _Child | None = None


@contextmanager
def isolated() -> Iterator[None]:
    """Inside, every thread's calls of `may_crash` functions go to one child."""
    global _child
    outer, _child = _child, (child := _Child())
    try:
        yield
    finally:
        _child = outer
        child.stop()


def may_crash(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        child = _child
        return function(*arguments, **options) if child is None else child.call(call, arguments, options)

    return call


def serve(descriptor: int) -> None:
    from multiprocessing.connection import Connection

    pipe = Connection(descriptor)
    pipe.send("ready")
    while True:
        try:
            function, arguments, options = pipe.recv()
        except EOFError:
            return
        try:
            result = function(*arguments, **options)
        except Exception as error:
            result = error
        pipe.send(result)
