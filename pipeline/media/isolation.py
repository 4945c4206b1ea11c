"""Decoding in a child process, so that a file which crashes its decoder costs one row and not the worker.

It copies every picture between processes, so plain images use it only in work that has already lost a worker.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np

from pipeline.errors import MmpipeError, RowError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_TRIES = 2  # the first child may have been killed from outside, or harmed by an earlier file
_START = "import sys; sys.path[:] = sys.argv[2:]; from pipeline.media.isolation import serve; serve(int(sys.argv[1]))"


class Child:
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
                    result = _receive(pipe)
                except (EOFError, OSError):
                    if (status := self.stop()) == -signal.SIGPROF:
                        raise RowError("too_slow", "it takes longer than media.max_render_seconds") from None
                    continue
                except BaseException:  # or the next call would get this one's result
                    self.stop()
                    raise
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


_child: Child | None = None


@contextmanager
def isolated() -> Iterator[None]:
    """Inside, every thread's calls of `may_crash` functions go to one child."""
    global _child
    outer, _child = _child, (child := Child())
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


@contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """For a child. The signal ends it even inside a library, and a busy machine does not bring it on sooner."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _send(pipe: Connection, value: object) -> None:
    """Arrays follow the pickle as they are, which spares three copies of each."""
    arrays: list[pickle.PickleBuffer] = []
    head = pickle.dumps(value, protocol=5, buffer_callback=arrays.append)
    pipe.send((head, [len(array.raw()) for array in arrays]))
    for rest in (array.raw() for array in arrays):
        while rest:
            rest = rest[os.write(pipe.fileno(), rest) :]


def _receive(pipe: Connection) -> Any:
    head, sizes = pipe.recv()
    arrays = [np.empty(size, np.uint8) for size in sizes]
    for rest in (array.data for array in arrays):
        while rest:
            if not (count := os.readv(pipe.fileno(), [rest])):
                raise EOFError
            rest = rest[count:]
    return pickle.loads(head, buffers=arrays)


def serve(descriptor: int) -> None:
    from multiprocessing.connection import Connection

    pipe = Connection(descriptor)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its parent
    pipe.send("ready")
    while True:
        try:
            function, arguments, options = pipe.recv()
        except (EOFError, ConnectionError):
            return
        try:
            result = function(*arguments, **options)
        except Exception as error:
            result = error
        with suppress(ConnectionError):
            _send(pipe, result)
