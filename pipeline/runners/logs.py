"""Sends what Ray, vLLM and the workers print to a log file."""

import io
import logging
import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from pipeline.io import storage

UPLOAD_SECONDS = 10.0
_UPLOAD_BYTES_A_SECOND = 100_000  # a store cannot append, so a long log is sent less often


class _Log(io.TextIOWrapper):
    def write(self, text: str) -> int:
        # A full disk must not fail a print, and Ray's threads may outlive the file.
        with suppress(OSError, ValueError):
            super().write(storage.redact(text))
        return len(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError):
            super().flush()


@contextmanager
def logs_to(uri: str | None) -> Iterator[Callable[[str], object]]:
    """Gives a function that writes to the log, which grows as the job runs, in a bucket too."""
    with tempfile.TemporaryDirectory(prefix="mmpipe-") as scratch, ExitStack() as stack:
        path = Path(storage.absolute(uri)) if uri and storage.is_local(uri) else Path(scratch, "log")
        log = _Log(path.open("wb"), "utf-8", "backslashreplace", line_buffering=True)
        if uri and not storage.is_local(uri):
            stack.enter_context(_uploading(path, uri))
        try:
            with _ray_logging_to(log), _native_errors_to(log), redirect_stdout(log), redirect_stderr(log):
                yield log.write
        except Exception:
            traceback.print_exc(file=log)
            raise
        finally:
            with suppress(OSError):
                log.close()


@contextmanager
def _uploading(path: Path, uri: str) -> Iterator[None]:
    ended = threading.Event()

    def upload() -> None:
        sent, last = 0, False
        while not last:
            # The first comes early, so that a run which dies at once does not leave the last run's log.
            last = ended.wait(max(UPLOAD_SECONDS, sent / _UPLOAD_BYTES_A_SECOND) if sent else UPLOAD_SECONDS / 10)
            with suppress(OSError):
                if path.stat().st_size > sent:
                    storage.write_bytes(uri, data := path.read_bytes())
                    sent = len(data)

    thread = threading.Thread(target=upload, name="mmpipe-log", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


@contextmanager
def _ray_logging_to(log: _Log) -> Iterator[None]:
    """Ray's handlers hold on to the stream that they were made under."""

    def move(source: object, target: object) -> None:
        for handler in logging.getLogger("ray").handlers + logging.getLogger("ray.data").handlers:
            if vars(handler).get("stream") is source:
                vars(handler)["stream"] = target

    stderr = sys.stderr
    move(stderr, log)
    try:
        yield
    finally:
        move(log, stderr)


@contextmanager
def _native_errors_to(log: _Log) -> Iterator[None]:
    """Ray's C++ core writes to the descriptor itself."""
    saved = os.dup(2)
    os.dup2(log.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
