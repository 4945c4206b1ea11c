"""Where calls wait for the model's thread, and how they are gathered into batches."""

from __future__ import annotations

import contextlib
import random
import threading
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pipeline.engines.requests import CompletionBuilder

if TYPE_CHECKING:
    from pipeline.engines.choices import Tree
    from pipeline.engines.requests import Placed
    from pipeline.engines.transformers.guide import Guide
    from pipeline.models.base import Family
    from pipeline.records import Sampling, StateSelection

_LINGER_SECONDS = 0.005


@dataclass(eq=False)
class QueuedCall:
    family: Family
    token_ids: list[int]
    placed: list[Placed]
    adapter: str | None
    sampling: Sampling
    max_tokens: int  # what the context leaves of Sampling.max_tokens
    tree: Tree  # what to score instead of generating, if anything
    states: StateSelection | None = None  # set to read hidden states instead
    future: Future[Any] = field(default_factory=Future)

    def __post_init__(self) -> None:
        self.rewind()

    def rewind(self) -> None:
        self.answer = CompletionBuilder(self.family, self.sampling)
        self.random = random.Random(self.sampling.seed)
        self.guide: Guide | None = None

    def settle(self, outcome: object) -> None:
        with contextlib.suppress(InvalidStateError):  # cancelled meanwhile
            if isinstance(outcome, Exception):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)


class RequestQueue:
    def __init__(self, max_requests: int, max_tokens: int) -> None:
        self._max_requests = max_requests
        self._max_tokens = max_tokens
        self._waiting: list[QueuedCall] = []
        self._changed = threading.Condition()
        self._running: list[QueuedCall] = []
        self._failure: Exception | None = None

    def put(self, request: QueuedCall) -> None:
        with self._changed:
            if self._failure:
                raise self._failure
            self._waiting.append(request)
            self._changed.notify()

    def close(self, failure: Exception) -> None:
        """Fail every request, now and from now on."""
        with self._changed:
            self._failure = self._failure or failure
            for request in self._waiting + self._running:
                request.settle(self._failure)
            self._changed.notify()

    def take(self, padding_limit: int | None) -> list[QueuedCall]:
        """Wait for a batch: the oldest request and those most like it. It is empty once closed."""
        with self._changed:
            self._running = []
            while not self._failure:
                # Calls that were made together are still arriving.
                while len(self._waiting) < self._max_requests and self._changed.wait(_LINGER_SECONDS):
                    pass
                self._waiting = [request for request in self._waiting if not request.future.done()]
                if self._waiting:
                    self._running = self._gather(padding_limit)
                    self._waiting = [request for request in self._waiting if request not in self._running]
                    break
                if not self._failure:
                    self._changed.wait()
            return self._running

    def _gather(self, padding_limit: int | None) -> list[QueuedCall]:
        oldest, *others = self._waiting
        others.sort(key=lambda request: abs(len(request.token_ids) - len(oldest.token_ids)))
        batch = [oldest]
        for request in others:
            if request.adapter == oldest.adapter and self._fits([*batch, request], padding_limit):
                batch.append(request)
        return batch

    def _fits(self, batch: list[QueuedCall], padding_limit: int | None) -> bool:
        if len(batch) > self._max_requests:
            return False
        lengths = [len(request.token_ids) for request in batch]
        end = max(lengths) + max(request.max_tokens for request in batch)
        if padding_limit is not None and end > padding_limit and min(lengths) < max(lengths):
            return False
        return len(batch) * max(lengths) <= self._max_tokens
