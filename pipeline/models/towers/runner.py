"""Gathers items from any thread into full batches and keeps a tower busy with them."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TYPE_CHECKING, Literal

import torch

from pipeline.errors import MmpipeError, RowError
from pipeline.models.towers.transfer import CpuLane, GpuLane, Wait

if TYPE_CHECKING:
    import numpy as np

    from pipeline.models.base import Family
    from pipeline.records import Prepared

log = logging.getLogger(__name__)

CPU_BATCH_TOKENS = 2048  # a CPU gains nothing from more, and answers would only come later
LINGER_SECONDS = 0.003  # how long the oldest item waits for a batch to fill
RECOVERY_SECONDS = 60.0  # after running out of memory, how long until batches may grow again


@dataclass(frozen=True)
class Entry:
    item: Prepared
    tokens: int
    submitted: float
    future: Future[np.ndarray]


class TowerRunner:
    """One thread starts batches and another delivers them. Callers bound what they have in flight."""

    def __init__(
        self,
        family: Family,
        device: Literal["cpu", "gpu"],
        dtype: str,
        batch_tokens: int | None = None,
        gpu_memory: float | None = None,
    ) -> None:
        on_gpu = device == "gpu"
        place = _claim_gpu(gpu_memory) if on_gpu else torch.device("cpu")
        self.tower = family.load_tower(place, getattr(torch, dtype))
        self.batch_tokens = batch_tokens or (self.tower.gpu_batch_tokens if on_gpu else CPU_BATCH_TOKENS)
        self._most_tokens = self.batch_tokens
        self._resized = time.monotonic()
        self.encoded = 0
        self.busy_seconds = 0.0
        self._lane = GpuLane(self.tower) if on_gpu else CpuLane(self.tower)
        self._room = threading.Semaphore(self._lane.depth)
        self._changed = threading.Condition()
        self._waiting: deque[Entry] = deque()
        self._waiting_tokens = 0
        self._closed = False
        self._started: SimpleQueue[tuple[list[Entry], Wait] | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._start_batches, name="tower-start", daemon=True),
            threading.Thread(target=self._deliver_batches, name="tower-deliver", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, prepared: Prepared) -> Future[np.ndarray]:
        """The item's [rows, hidden] embedding: float32, float16, or bfloat16 bits as uint16."""
        entry = Entry(prepared, self.tower.tokens(prepared), time.monotonic(), Future())
        with self._changed:
            if self._closed:
                raise MmpipeError("The encoder is closed.")
            self._waiting.append(entry)
            self._waiting_tokens += entry.tokens
            if len(self._waiting) == 1 or self._waiting_tokens >= self.batch_tokens:
                self._changed.notify()
        return entry.future

    def close(self) -> None:
        """Finish the batches that have started, and fail the items that still wait."""
        with self._changed:
            self._closed = True
            abandoned, self._waiting = self._waiting, deque()
            self._changed.notify()
        _fail(_claim(list(abandoned)), MmpipeError("The encoder was closed before it reached this item."))
        for thread in self._threads:
            thread.join()

    def _start_batches(self) -> None:
        with torch.inference_mode():
            while True:
                if time.monotonic() - self._resized > RECOVERY_SECONDS:  # a neighbour on the card may have let go
                    self._resize(min(2 * self.batch_tokens, self._most_tokens))
                with self._room:  # choose the batch as late as possible, when it is fullest
                    batch = self._next_batch()
                if batch is None:
                    break
                if wanted := _claim(batch):
                    self._start(wanted)
        self._started.put(None)

    def _next_batch(self) -> list[Entry] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            if self._waiting:
                patience = self._waiting[0].submitted + LINGER_SECONDS - time.monotonic()
                self._changed.wait_for(
                    lambda: self._waiting_tokens >= self.batch_tokens or self._closed, max(patience, 0)
                )
            if self._closed:
                return None
            batch = [self._waiting.popleft()]
            tokens = batch[0].tokens
            other_kinds = []
            while self._waiting and tokens + self._waiting[0].tokens <= self.batch_tokens:
                entry = self._waiting.popleft()
                if entry.item.kind == batch[0].item.kind:
                    batch.append(entry)
                    tokens += entry.tokens
                else:
                    other_kinds.append(entry)
            self._waiting.extendleft(reversed(other_kinds))
            self._waiting_tokens -= tokens
            return batch

    def _start(self, batch: list[Entry]) -> None:
        self._room.acquire()
        try:
            self._started.put((batch, self._lane.start([entry.item for entry in batch])))
            return
        except torch.OutOfMemoryError:
            pass  # handled below, once the traceback has let go of the batch's tensors
        except Exception as error:
            self._room.release()
            _fail(batch, error)
            return
        self._room.release()
        self._split(batch)

    def _split(self, batch: list[Entry]) -> None:
        tokens = sum(entry.tokens for entry in batch)
        if len(batch) == 1:
            message = (
                f"The encoder ran out of memory on one {batch[0].item.kind} of {tokens} tokens; "
                "give it more GPU memory, or lower model.max_pixels or model.max_tiles."
            )
            _fail(batch, RowError("encoder_out_of_memory", message, transient=True))
            return
        self._resize(min(self.batch_tokens, tokens // 2))
        log.warning("The encoder ran out of memory; its batches now hold %d tokens.", self.batch_tokens)
        self._start(batch[: len(batch) // 2])
        self._start(batch[len(batch) // 2 :])

    def _resize(self, tokens: int) -> None:
        self.batch_tokens, self._resized = tokens, time.monotonic()

    def _deliver_batches(self) -> None:
        while started := self._started.get():
            batch, wait = started
            try:
                try:
                    rows, seconds = wait()
                finally:
                    self._room.release()
                embeddings = [_copy_out(part) for part in rows.split([entry.item.rows for entry in batch])]
            except Exception as error:
                _fail(batch, error)
                continue
            self.encoded += len(batch)
            self.busy_seconds += seconds
            for entry, embedding in zip(batch, embeddings, strict=True):
                entry.future.set_result(embedding)


def _claim_gpu(memory: float | None) -> torch.device:
    if not torch.cuda.is_available():  # ROCm builds of torch answer to this name too
        raise MmpipeError("The encoder was placed on a GPU, but torch sees none on this node.")
    device = torch.device("cuda", torch.cuda.current_device())
    if memory is not None:
        torch.cuda.set_per_process_memory_fraction(float(memory), device)
    return device


def _claim(batch: list[Entry]) -> list[Entry]:
    """The entries that nobody has cancelled. From here on nobody can."""
    return [entry for entry in batch if entry.future.set_running_or_notify_cancel()]


def _fail(batch: list[Entry], error: Exception) -> None:
    for entry in batch:
        entry.future.set_exception(error)


def _copy_out(rows: torch.Tensor) -> np.ndarray:
    """A view would keep the whole batch, and its pinned buffer, alive for as long as a cache holds it."""
    return (rows.view(torch.uint16) if rows.dtype == torch.bfloat16 else rows).numpy().copy()
