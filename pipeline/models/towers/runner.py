"""Gathers items from any thread into full batches and keeps a tower busy with them."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, pairwise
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
class QueuedItem:
    item: Prepared
    tokens: int
    submitted: float
    future: Future[np.ndarray]


class TowerRunner:
    """Batches are gathered, started and delivered on separate threads. Callers bound what they have in flight."""

    def __init__(
        self,
        family: Family,
        device: Literal["cpu", "gpu"],
        dtype: str,
        batch_tokens: int | None = None,
        gpu_memory: float | None = None,
        cores: int | None = None,
    ) -> None:
        on_gpu = device == "gpu"
        place = _claim_gpu(gpu_memory) if on_gpu else torch.device("cpu")
        self.tower = family.load_tower(place, getattr(torch, dtype))
        self.batch_tokens = batch_tokens or (self.tower.gpu_batch_tokens if on_gpu else CPU_BATCH_TOKENS)
        self._most_tokens = self.batch_tokens
        self._resized = time.monotonic()
        self.encoded = 0
        self.busy_seconds = 0.0
        self._lane = GpuLane(self.tower) if on_gpu else CpuLane(self.tower, cores, self._count_batches)
        self._room = threading.Semaphore(self._lane.depth)
        self._under_way = 0  # batches
        self._changed = threading.Condition()
        self._waiting: deque[QueuedItem] = deque()
        self._waiting_tokens = 0
        self._closed = False
        self._starter = ThreadPoolExecutor(self._lane.starters, "tower-start")
        self._deliverer = ThreadPoolExecutor(1, "tower-deliver")
        self._gatherer = threading.Thread(target=self._gather_batches, name="tower-gather", daemon=True)
        self._gatherer.start()

    def submit(self, prepared: Prepared) -> Future[np.ndarray]:
        """The item's [tokens, hidden] embedding: float32, float16, or bfloat16 bits as uint16.

        It is a view that keeps its whole batch alive, so copy what is kept for long.
        """
        entry = QueuedItem(prepared, self.tower.tokens(prepared), time.monotonic(), Future())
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
        self._gatherer.join()
        self._starter.shutdown()
        self._deliverer.shutdown()

    def _gather_batches(self) -> None:
        while True:
            self._room.acquire()  # choose the batch as late as possible, when it is fullest
            if time.monotonic() - self._resized > RECOVERY_SECONDS:  # a neighbour on the card may have let go
                self._resize(min(2 * self.batch_tokens, self._most_tokens))
            if (batch := self._next_batch()) is None:
                return
            wanted = _claim(batch)
            try:
                data = self._lane.gather([entry.item for entry in wanted]) if wanted else None
            except Exception as error:
                data = None
                _fail(wanted, error)
            self._starter.submit(self._run, wanted, data)
            del batch, wanted, data

    def _run(self, batch: list[QueuedItem], data: torch.Tensor | None) -> None:
        if data is not None:
            self._start(batch, data)
        self._deliverer.submit(self._make_room)

    def _make_room(self) -> None:
        with self._changed:
            self._under_way -= 1
        self._room.release()

    def _count_batches(self) -> int:
        with self._changed:
            return self._under_way + min(len(self._waiting), -(-self._waiting_tokens // self.batch_tokens))

    def _next_batch(self) -> list[QueuedItem] | None:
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
            self._under_way += 1
            return batch

    @torch.inference_mode()
    def _start(self, batch: list[QueuedItem], data: torch.Tensor) -> None:
        try:
            self._deliverer.submit(self._deliver, batch, self._lane.start(data, [entry.item for entry in batch]))
            return
        except torch.OutOfMemoryError:
            pass  # handled below, once the traceback has let go of the batch's tensors
        except Exception as error:
            _fail(batch, error)
            return
        self._split(batch, data)

    def _split(self, batch: list[QueuedItem], data: torch.Tensor) -> None:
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
        half = len(batch) // 2
        size = sum(entry.item.data.size for entry in batch[:half])
        self._start(batch[:half], data[:size])
        self._start(batch[half:], data[size:])

    def _resize(self, tokens: int) -> None:
        self.batch_tokens, self._resized = tokens, time.monotonic()

    def _deliver(self, batch: list[QueuedItem], wait: Wait) -> None:
        try:
            rows, seconds = wait()
            embeddings = _split_items(rows, [entry.item.rows for entry in batch])
        except Exception as error:
            _fail(batch, error)
            return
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


def _claim(batch: list[QueuedItem]) -> list[QueuedItem]:
    """The entries that nobody has cancelled. From here on nobody can."""
    return [entry for entry in batch if entry.future.set_running_or_notify_cancel()]


def _fail(batch: list[QueuedItem], error: Exception) -> None:
    for entry in batch:
        entry.future.set_exception(error)


def _split_items(rows: torch.Tensor, counts: list[int]) -> list[np.ndarray]:
    if len(rows) != sum(counts):
        raise RuntimeError(f"The encoder gave {len(rows)} tokens for a batch that needs {sum(counts)}.")
    values = (rows.view(torch.uint16) if rows.dtype == torch.bfloat16 else rows).numpy()
    return [values[start:end] for start, end in pairwise(accumulate(counts, initial=0))]
