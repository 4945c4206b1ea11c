"""Sends what Ray, vLLM and the workers print to a log file."""

import io
import logging
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from pipeline.io import storage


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
def logs_to(uri: str | None) -> Iterator[None]:
    """A local log grows as the job runs. One in a bucket is uploaded at the end."""
    with tempfile.TemporaryDirectory(prefix="mmpipe-") as scratch:
        path = Path(storage.absolute(uri)) if uri and storage.is_local(uri) else Path(scratch, "log")
        log = _Log(path.open("wb"), "utf-8", "backslashreplace", line_buffering=True)
        try:
            with _ray_logging_to(log), _native_errors_to(log), redirect_stdout(log), redirect_stderr(log):
                yield
        except Exception:
            traceback.print_exc(file=log)
            raise
        finally:
            with suppress(OSError):
                log.close()
                if uri and not storage.is_local(uri):
                    storage.write_bytes(uri, path.read_bytes())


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
