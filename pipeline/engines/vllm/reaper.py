"""Kills an engine's processes when their host dies, which vLLM's engine core does not notice.

This file is also the script of the watching process. It reads a pipe that only the host holds open.
"""

import contextlib
import os
import select
import subprocess
import sys

import psutil

_POLL_SECONDS = 0.2


class Reaper:
    """Adopts the processes that start below this one from now until `seal`."""

    def __init__(self) -> None:
        spared = ",".join(str(child.pid) for child in psutil.Process().children(recursive=True))
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(os.getpid()), spared],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self._process.wait()  # it forks, and the copy goes on

    def seal(self) -> None:
        self._send(b"s")

    def close(self) -> None:
        """Kill whatever is left, and wait for that."""
        self._send(b"c")
        assert self._process.stdin and self._process.stdout
        with self._process.stdin, self._process.stdout:
            self._process.stdout.read()

    def _send(self, message: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(message)


def _new_children(host: psutil.Process, spared: set[str]) -> set[psutil.Process]:
    found = set()
    with contextlib.suppress(psutil.Error):
        for child in host.children(recursive=True):  # the engine core may be a fork server's child
            with contextlib.suppress(psutil.Error):
                # The tracker outlives the engine, to unlink the shared memory that a kill leaves behind.
                if str(child.pid) not in spared and "resource_tracker" not in " ".join(child.cmdline()):
                    found.add(child)
    return found


def _with_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found |= {process, *process.children(recursive=True)}
    return found


def _watch(host_pid: str, spared: str) -> None:
    host = psutil.Process(int(host_pid))
    if os.fork():  # Ray kills an actor's direct children with it
        return
    adopted: set[psutil.Process] = set()
    message = None
    while message is None:
        if select.select([0], [], [], _POLL_SECONDS)[0]:
            message = os.read(0, 1)
        adopted = _with_descendants(adopted | _new_children(host, set(spared.split(","))))
    if message == b"s":
        os.read(0, 1)
    for process in _with_descendants(adopted):
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    _watch(*sys.argv[1:])
