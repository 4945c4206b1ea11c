"""The encoder and engine stages as Ray Data actors."""

import atexit
import logging
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from logging.handlers import QueueHandler
from queue import Empty, SimpleQueue
from typing import Any

import pyarrow as pa

from pipeline.errors import EngineDeadError, MmpipeError
from pipeline.runners.processes import collect_garbage_rarely, keep_freed_memory, switch_threads_often
from pipeline.stages.parcels import pack, unpack

_EXIT_SECONDS = 30


class _StageActor:
    def __init__(self, build: Callable[[], Any]) -> None:
        keep_freed_memory()
        # Ray's C++ destructors can deadlock as a worker exits, which would leave it holding its memory.
        atexit.register(signal.alarm, _EXIT_SECONDS)
        self._stage: Any = None
        self._failure: Exception | None = None
        self._warnings: SimpleQueue[logging.LogRecord] = SimpleQueue()
        handler = QueueHandler(self._warnings)
        handler.setLevel(logging.WARNING)
        logging.getLogger("pipeline").addHandler(handler)
        try:
            self._stage = build()
        except Exception as error:
            # Raised by the first call: Ray would report a constructor's error as a nameless death.
            traceback.print_exc()
            message = f"{type(self).__name__} could not start: {type(error).__name__}: {error}"
            self._failure = error if isinstance(error, MmpipeError) else MmpipeError(message)
        collect_garbage_rarely()

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        if self._failure:
            raise self._failure
        try:
            for parcel in unpack(block):
                done = self._stage(parcel) if self._stage else parcel
                with suppress(Empty):
                    while True:
                        done.warnings.append(self._warnings.get_nowait().getMessage())
                yield pack(done)
        except EngineDeadError:
            # Ray restarts a dead actor and redoes its tasks; an exception would end the job instead.
            traceback.print_exc()
            os._exit(1)

    def __del__(self) -> None:
        if self._stage:
            self._stage.close()


class EncoderActor(_StageActor):
    def __init__(self, build: Callable[[], Any]) -> None:
        super().__init__(build)
        switch_threads_often()


class EngineActor(_StageActor):
    pass
