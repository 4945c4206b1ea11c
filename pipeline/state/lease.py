"""One writer for each output.

Leases are numbered files, each created by a conditional write, and the highest number holds. Its holder
rewrites it as a sign of life. Contenders watch for that change, so no two clocks need to agree.
"""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from pipeline.errors import OutputBusyError
from pipeline.io import storage
from pipeline.state.folder import StateFolder

_RENEWALS = 6  # in one lease period
_held: set[str] = set()  # the tokens of this process's leases. A full disk can keep a file from saying "released"


@dataclass(frozen=True)
class Claim:
    """Proof of holding the lease, which any task can check."""

    folder: str
    number: int

    @property
    def uri(self) -> str:
        return storage.join(self.folder, f"{self.number}.json")

    def verify(self) -> None:
        if _latest(self.folder).number != self.number:
            raise OutputBusyError("Another run has taken over this output, so this one publishes nothing more.")


class Lease:
    """Held inside a `with` block. `progress` gives what `mmpipe status` shows of the holder."""

    def __init__(self, state: StateFolder, seconds: float, progress: Callable[[], object] = dict) -> None:
        self._state = state
        self._seconds = seconds
        self._progress = progress
        self._token = uuid.uuid4().hex
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="mmpipe-lease", daemon=True)

    def __enter__(self) -> Claim:
        _held.add(self._token)
        try:
            self._take()
        except BaseException:
            _held.discard(self._token)
            raise
        self._renewer.start()
        return self._claim

    def _take(self) -> None:
        folder = self._state.path("lease")
        while True:
            last = _latest(folder)
            if last.number and _outlives_wait(last):
                holder = _read(_latest(folder))
                raise OutputBusyError(
                    f"Another run (process {holder.get('pid')} on {holder.get('host')}) is writing to "
                    f"{self._state.output}."
                )
            self._claim = Claim(folder, last.number + 1)
            created = storage.create_bytes(self._claim.uri, self._record())
            # A write that was retried can report a clash with its own first try.
            if created or _read(self._claim).get("token") == self._token:
                break
        self._claim.verify()
        storage.remove([Claim(folder, number).uri for number in _numbers(folder) if number <= last.number])

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._renewer.join()
        _held.discard(self._token)
        with suppress(OSError):  # a lease that cannot be released expires instead
            storage.write_bytes(self._claim.uri, self._record())

    def _renew(self) -> None:
        while not self._ended.wait(self._seconds / _RENEWALS):
            with suppress(OSError):  # if the store stays away, `verify` finds out who holds the output
                storage.write_bytes(self._claim.uri, self._record())

    def _record(self) -> bytes:
        record = {
            "token": self._token,
            "host": socket.gethostname(),
            "process_space": _process_space(),
            "pid": os.getpid(),
            "started": _start_time(psutil.Process()),
            "seconds": self._seconds,
            "renewed": time.time(),
            "released": self._ended.is_set(),
            "progress": self._progress(),
        }
        return json.dumps(record).encode()


def live_holder(state: StateFolder) -> dict[str, Any] | None:
    """The run that seems to hold the output, judged without waiting."""
    holder = _read(_latest(state.path("lease")))
    alive = _is_alive(holder)
    if alive is None:
        alive = time.time() - holder["renewed"] < holder["seconds"]
    return holder if alive else None


def _outlives_wait(claim: Claim) -> bool:
    holder = _read(claim)
    alive = _is_alive(holder)
    if alive is not None:
        return alive
    deadline = time.monotonic() + holder["seconds"]
    while time.monotonic() < deadline:
        time.sleep(min(1.0, holder["seconds"] / _RENEWALS))
        now = _read(claim)
        if now != holder:
            return _is_alive(now) is not False
    return False


def _is_alive(holder: dict[str, Any]) -> bool | None:
    """None when only waiting can tell."""
    if not holder or holder["released"]:
        return False
    if holder["process_space"] != _process_space():
        return None
    try:
        process = psutil.Process(holder["pid"])
        if process.status() == psutil.STATUS_ZOMBIE or abs(_start_time(process) - holder["started"]) > 1:
            return False
        if process.pid == os.getpid():
            return holder["token"] in _held
        # A run that is suspended, or could not release its lease, renews nothing: it expires like a remote one.
        silent = time.time() - holder["renewed"] > holder["seconds"]
        return None if silent or process.status() == psutil.STATUS_STOPPED else True
    except psutil.NoSuchProcess:
        return False
    except psutil.Error:
        return None


def _start_time(process: psutil.Process) -> float:
    """Counted from boot, so that setting the clock does not make a live process look like a new one."""
    return process.create_time() - psutil.boot_time()


def _process_space() -> str:
    """Equal only where process ids mean the same: containers can share a host name."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return socket.gethostname()


def _numbers(folder: str) -> list[int]:
    stems = (name.removesuffix(".json") for name in storage.list_names(folder))
    return [int(stem) for stem in stems if stem.isdigit()]


def _latest(folder: str) -> Claim:
    return Claim(folder, max(_numbers(folder), default=0))


def _read(claim: Claim) -> dict[str, Any]:
    """A damaged lease has no holder. If one lives after all, its next `verify` stops it."""
    try:
        return json.loads(storage.read_bytes(claim.uri))
    except (FileNotFoundError, ValueError):
        return {}
