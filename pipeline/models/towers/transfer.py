"""Moves a batch to the tower's device and its embeddings back."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import torch

from pipeline.models.towers.base import Tower, join_bytes

if TYPE_CHECKING:
    from pipeline.records import Prepared

# Blocks until a started batch is done, and returns its embeddings on the host and the device's seconds.
Wait = Callable[[], tuple[torch.Tensor, float]]


class CpuLane:
    """Runs a batch on each core while there are enough, and at the lowest priority.

    The threads of one batch spin while they wait for each other, as an engine's do, so two such teams on the same
    cores would waste a fifth of them.
    """

    def __init__(self, tower: Tower, cores: int | None, batches: Callable[[], int]) -> None:
        """`batches` counts those that run or wait. Without `cores`, one runs at a time on torch's own threads."""
        self.tower, self.cores, self.batches = tower, cores, batches
        self.starters = cores or 1  # threads that call `start`
        self.depth = self.starters  # batches that may be gathered and undelivered at once

    def gather(self, items: Sequence[Prepared]) -> torch.Tensor:
        return join_bytes(items)

    def start(self, data: torch.Tensor, items: Sequence[Prepared]) -> Wait:
        share = 1.0
        if self.cores:
            with suppress(AttributeError, OSError):  # only Linux has it, for each thread
                os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
            threads = max(1, self.cores // self.batches())
            torch.set_num_threads(threads)
            share = threads / self.cores
        began = time.perf_counter()
        rows = self.tower.encode(data, items)
        seconds = share * (time.perf_counter() - began)
        return lambda: (rows, seconds)


class GpuLane:
    """One stream each for copies in, compute and copies out, so that neighbouring batches overlap.

    Torch's pinned allocator recycles the host buffers once their copies have finished.
    """

    starters = 1
    depth = 3  # one is gathered, one is queued and one runs

    def __init__(self, tower: Tower) -> None:
        self.tower = tower
        self.inbound, self.compute, self.outbound = (torch.cuda.Stream(tower.device) for _ in range(3))
        torch.cuda.synchronize(tower.device)  # the weights were written on another stream

    def gather(self, items: Sequence[Prepared]) -> torch.Tensor:
        return join_bytes(items, pinned=True)

    def start(self, data: torch.Tensor, items: Sequence[Prepared]) -> Wait:
        began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        arrived = torch.cuda.Event(blocking=True)  # waiting for it sleeps instead of spinning
        with torch.cuda.stream(self.inbound):
            data = data.to(self.tower.device, non_blocking=True)
        data.record_stream(self.compute)
        self.compute.wait_stream(self.inbound)
        with torch.cuda.stream(self.compute):
            began.record()
            rows = self.tower.encode(data, items)
            ended.record()
        rows.record_stream(self.outbound)
        self.outbound.wait_event(ended)
        with torch.cuda.stream(self.outbound):
            host = torch.empty(rows.shape, dtype=rows.dtype, pin_memory=True).copy_(rows, non_blocking=True)
            arrived.record()

        def wait() -> tuple[torch.Tensor, float]:
            arrived.synchronize()
            return host, began.elapsed_time(ended) / 1000

        return wait
