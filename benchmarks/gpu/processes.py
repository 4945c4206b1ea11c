"""Each side runs in a process of its own, which is ended with all that it started: engines can hang at exit."""

import multiprocessing
import os
import resource
import signal
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import psutil

_LOG_TAIL = 1500  # characters


def in_own_process(function: str, arguments: tuple[Any, ...], log: Path, seconds: float) -> Iterator[dict[str, Any]]:
    """What "module:function" yields, and then, if it failed or ran out of time, a line that says so."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_child, args=(function, arguments, log, theirs))
    log.write_text("")
    process.start()
    deadline = time.monotonic() + seconds
    try:
        while process.is_alive() and time.monotonic() < deadline:
            if ours.poll(0.2):
                if (line := ours.recv()) is None:
                    return
                if isinstance(line, str):
                    break
                yield line
        else:
            line = f"It took over {seconds:g} s." if process.is_alive() else f"It died with status {process.exitcode}."
        yield {"error": line, "log": str(log), "log_tail": log.read_text(errors="replace")[-_LOG_TAIL:]}
    finally:
        _end(process.pid)
        process.join()


def _child(function: str, arguments: tuple[Any, ...], log: Path, parent: Connection) -> None:
    os.setsid()
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    multiprocessing.set_start_method(None, force=True)  # as in a program that was started by hand
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # for connections, and tensors in shared memory
    try:
        for line in resolve_name(function)(*arguments) or ():
            parent.send(line)
        parent.send(None)
    except BaseException as error:
        traceback.print_exc()
        parent.send(f"{type(error).__name__}: {error}"[-_LOG_TAIL:])
    with suppress(EOFError):
        parent.recv()  # stay, so that the parent can still find this one's children
    os.killpg(0, signal.SIGKILL)


def _end(pid: int | None) -> None:
    assert pid
    family = []
    with suppress(psutil.NoSuchProcess):
        family = [root := psutil.Process(pid), *root.children(recursive=True)]
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    deadline = time.monotonic() + 30
    while any(map(_holds_on, family)) and time.monotonic() < deadline:  # the next side needs the card's memory
        time.sleep(0.1)


def _holds_on(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False
