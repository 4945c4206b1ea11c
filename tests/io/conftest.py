import os
import socket
from types import SimpleNamespace

import pyarrow.fs
import pyarrow.parquet
import pytest
import tenacity.nap

from pipeline.io import remote
from tests.support.web import serving


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Stops a client that turns to any other host, and fails its test, even if the client hides the error."""
    strays = []

    def fence(owner, name, host_of):
        real = getattr(owner, name)

        def guarded(*arguments, **options):
            if (host := host_of(*arguments, **options)) not in ("127.0.0.1", "localhost", "::1", None):
                strays.append(host)
                raise PermissionError(f"A test may not reach {host}")
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, guarded)

    fence(socket, "getaddrinfo", lambda host, *_, **__: host)
    for name in ("connect", "connect_ex"):
        fence(socket.socket, name, lambda _, address: address[0] if isinstance(address, tuple) else None)
    # Given a URI, Arrow uses clients of its own, which know neither Python's sockets nor the emulators.
    fence(pyarrow.fs, "_resolve_filesystem_and_path", lambda path, *_, **__: path if "://" in str(path) else None)
    monkeypatch.setattr(pyarrow.parquet.core, "_resolve_filesystem_and_path", pyarrow.fs._resolve_filesystem_and_path)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    yield strays
    assert not strays


@pytest.fixture
def waits(monkeypatch):
    """The pauses between tries, noted and not taken. They are 0 unless a server asks for one."""
    waits = []
    monkeypatch.setattr(remote, "FIRST_DELAY", 0)
    monkeypatch.setattr(tenacity.nap, "time", SimpleNamespace(sleep=waits.append))
    return waits


@pytest.fixture
def web(monkeypatch, waits):
    monkeypatch.setattr(remote, "_http_timeout", 30.0)
    with serving() as server:
        yield server
