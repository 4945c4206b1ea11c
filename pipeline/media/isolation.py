"""Decoding in a child process, so that a file which crashes its decoder costs one row and not the worker.

It copies every picture between processes, so plain images use it only in work that has already lost a worker.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import IO, TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np

from pipeline.errors import MmpipeError, RowError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    _Running = tuple[subprocess.Popen[bytes], Connection, IO[bytes]]

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Reply = tuple[bytes, list[int]]  # a pickle, and the sizes of the arrays that it leaves out

_TRIES = 2  # the first child may have been killed from outside, or harmed by an earlier file
_START = "import sys; sys.path[:] = sys.argv[1:]; from pipeline.media.isolation import serve; serve({}, {})"


class Child:
    """Started on first use, and again after each death. It ends when its parent's end of the pipe closes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: _Running | None = None

    def call(self, *message: object) -> Any:
        with self._lock:
            for _ in range(_TRIES):
                _, pipe, scratch = self._running or self._start()
                try:
                    pipe.send(message)
                    result = _unpack(pipe.recv(), scratch)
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
        (process, pipe, scratch), self._running = self._running, None
        pipe.close()
        scratch.close()
        return process.wait()

    def _start(self) -> _Running:
        from multiprocessing.connection import Pipe

        ours, theirs = Pipe()
        with theirs:
            scratch = tempfile.TemporaryFile(prefix="mmpipe-")  # noqa: SIM115
            shared = theirs.fileno(), scratch.fileno()
            command = [sys.executable, "-c", _START.format(*shared), *sys.path]
            self._running = subprocess.Popen(command, pass_fds=shared), ours, scratch
        try:
            ours.recv()
        except EOFError:  # no file is to blame
            raise MmpipeError(f"A process for decoding could not start (exit status {self.stop()}).") from None
        return self._running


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


def _pack(value: object, scratch: int) -> Reply:
    """Arrays go through a file that both processes hold, at half the cost of the pipe."""
    arrays: list[pickle.PickleBuffer] = []
    head = pickle.dumps(value, protocol=5, buffer_callback=arrays.append)
    if arrays:
        with open(scratch, "wb", closefd=False) as file:
            file.seek(0)
            file.writelines(array.raw() for array in arrays)
    return head, [len(array.raw()) for array in arrays]


def _unpack(reply: Reply, scratch: IO[bytes]) -> Any:
    head, sizes = reply
    arrays = [np.empty(size, np.uint8) for size in sizes]
    os.preadv(scratch.fileno(), [array.data for array in arrays], 0)
    return pickle.loads(head, buffers=arrays)


def serve(descriptor: int, scratch: int) -> None:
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
            reply = _pack(function(*arguments, **options), scratch)
        except Exception as error:
            reply = _pack(error, scratch)
        with suppress(ConnectionError):
            pipe.send(reply)
