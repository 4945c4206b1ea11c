"""A folder as a killed process would leave it, at every storage call.

A kill runs no clean-up, so what it leaves is the folder as it stood. One run that is watched thus gives all its crash
points: before each call of `storage`, and before each step inside one that changes a file.
"""

import inspect
import os
import shutil
import threading
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from pipeline.io import storage

_CHANGES = ("replace", "rename", "link", "remove", "unlink")


class File(NamedTuple):
    data: bytes
    time: int
    inode: int


def snapshot(folder, earlier=None):
    """Each file by its path. Those that are as in `earlier` are not read again."""
    files = {}
    for parent, _, names in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            with suppress(FileNotFoundError):
                status, known = os.stat(path), (earlier or {}).get(path)
                marks = status.st_mtime_ns, status.st_ino
                same = known and known[1:] == marks and len(known.data) == status.st_size
                files[path] = known if same else File(Path(path).read_bytes(), *marks)
    return files


def restore(folder, files):
    shutil.rmtree(folder, ignore_errors=True)
    for path, file in files.items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        Path(path).write_bytes(file.data)
        os.utime(path, ns=(file.time, file.time))


@contextmanager
def watched(folder, on_point):
    """Calls `on_point(files, call)` at each crash point, from any thread, one at a time."""
    lock, last = threading.RLock(), {}

    def watching(function, guard):
        def call(*arguments, **options):
            nonlocal last
            with guard:
                with lock:
                    last = snapshot(folder, last)
                    paths = [path.removeprefix(f"{folder}/") for path in arguments if isinstance(path, str)]
                    on_point(last, " ".join([function.__name__, *paths]))
                return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name, function in inspect.getmembers(storage, inspect.isfunction):
            if function.__module__ == storage.__name__ and not name.startswith("_"):
                patch.setattr(storage, name, watching(function, nullcontext()))
        for name in _CHANGES:
            patch.setattr(os, name, watching(getattr(os, name), lock))
        yield
