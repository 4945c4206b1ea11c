"""Lets vLLM's engine core import while its host does, instead of after it.

vLLM forks the core from a plain program, but spawns it from a Ray actor, whose threads a fork would lose. The core then
imports everything again. Here it is forked from a server process, which has no threads and starts with the host.
"""

import multiprocessing.forkserver
import os
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.context import ForkServerContext, ForkServerProcess
from typing import Any
from unittest import mock


def start_server(module: str) -> None:
    """Returns at once, while the server imports the module."""
    multiprocessing.forkserver.set_forkserver_preload([module])
    multiprocessing.forkserver.ensure_running()


@contextmanager
def forked_from_server() -> Iterator[None]:
    """vLLM has no setting for this way to start a process."""
    with mock.patch("vllm.v1.engine.utils.get_mp_context", Context):
        yield


class _Environment:
    """Unpickling it gives a process the environment of the one that pickled it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _set_environment, (dict(os.environ),)


def _set_environment(variables: dict[str, str]) -> None:
    os.environ.update(variables)


class _Process(ForkServerProcess):
    def __getstate__(self) -> dict[str, Any]:
        # First, because unpickling the rest imports modules that read it.
        return {"_environment": _Environment()} | vars(self)


class Context(ForkServerContext):
    """Its processes get today's environment, as spawned ones do, not the one that the server started with."""

    Process = _Process
