"""Step 3, in the engine pool: items to stored answers."""

import asyncio
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from pipeline.engines import open_engine
from pipeline.engines.base import EngineSpec
from pipeline.errors import EngineDeadError, MmpipeError, RowError
from pipeline.io.schemas import ANSWERS
from pipeline.models.base import Family
from pipeline.planning.resolved import ResolvedJob
from pipeline.records import Answer, MediaInput, Prompt, Request
from pipeline.stages.parcels import Item, Parcel
from pipeline.tasks.answering import answer

Result = TypeVar("Result")
CallLedger = Callable[..., Awaitable[Any]]  # takes the name of a Ledger method and its arguments
Primers = dict[Hashable, asyncio.Task[None]]  # by prefix

FLUSH_SECONDS = 10.0
_BEAT_SECONDS = 0.5
_DEATHS = 2  # of a parcel before its requests run alone, and of a lone request before it is set aside
_HOPELESS = 3  # requests set aside before any is answered


class Generator:
    """Called from several threads at once. All their requests meet on the engine's event loop.

    A parcel is acknowledged before its answers are stored, unless it is the last one here. If the process
    dies in between, assembling finds the gap and the requests are asked again.
    """

    def __init__(
        self, family: Family, spec: EngineSpec, store: Callable[[pa.Table], object], ledger: CallLedger
    ) -> None:
        self._store, self._ledger = store, ledger
        self._name = uuid.uuid4().hex
        self._engine = open_engine(family, spec)
        # Requests that wait for a primer are not in the engine yet.
        self._capacity = self._engine.capacity(self._engine.spec) * (2 if self._engine.wants_primers else 1)
        self._slots = asyncio.Semaphore(self._capacity)
        self._primed: deque[int] = deque(maxlen=self._capacity)  # the hashes of the latest prefixes
        self._run = ""
        self._resolved: ResolvedJob
        self._unreported_loads, self._reported_tokens = 1, 0
        self._idle, self._idle_since = 0.0, 0.0
        self._alone = asyncio.Lock()
        self._flushing = asyncio.Lock()
        self._parcels: set[asyncio.Task[Any]] = set()
        self._unstored: list[Answer] = []
        self._answered = self._stopping = False
        self._busy = 0.0  # seconds at full capacity that no parcel has reported yet
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="mmpipe-engine", daemon=True).start()
        try:
            self._wait(self._engine.start())
        except BaseException:
            self._engine.close()
            raise
        self._heartbeat = asyncio.run_coroutine_threadsafe(self._beat(), self._loop)

    def __call__(self, parcel: Parcel) -> Parcel:
        if self._heartbeat.done():
            self._heartbeat.result()
        if parcel.items:
            # A stopping run drops its parcels quietly: an error would end other engines before they store theirs.
            with suppress(CancelledError):
                self._wait(self._answer_parcel(parcel))
        return replace(parcel, items=[])

    def flush(self) -> None:
        self._wait(self._flush())

    def close(self) -> None:
        self._heartbeat.cancel()
        try:
            self.flush()
        finally:
            self._engine.close()

    def _wait(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _beat(self) -> None:
        flushed = time.monotonic()
        while not await self._ledger("beat", self._name, self._answered):
            await asyncio.sleep(_BEAT_SECONDS)
            if time.monotonic() - flushed >= FLUSH_SECONDS:
                flushed = time.monotonic()
                await self._flush()
        self._stopping = True
        for task in self._parcels:
            task.cancel()
        await self._flush()
        await asyncio.to_thread(self._engine.close)
        await self._ledger("leave", self._name)

    async def _flush(self) -> None:
        async with self._flushing:
            count = len(self._unstored)
            if count:
                answers = pa.Table.from_pylist(self._unstored[:count], ANSWERS)
                await asyncio.to_thread(self._store, answers)
                del self._unstored[:count]

    async def _answer_parcel(self, parcel: Parcel) -> None:
        if self._stopping:
            return
        task = asyncio.current_task()
        assert task
        if not self._parcels and self._idle_since:
            self._idle += time.monotonic() - self._idle_since
        self._parcels.add(task)
        name = "parcel " + parcel.items[0].requests[0].key
        try:
            if parcel.run != self._run:  # a session's next call, with other tasks
                self._resolved = await self._ledger("resolved", parcel.run)
                self._run, self._idle = parcel.run, 0.0
            deaths = await self._ledger("begin", name)
            ask = self._ask_alone if deaths >= _DEATHS else partial(self._ask_together, {})
            await asyncio.gather(*(self._answer_item(item, ask, parcel.counts) for item in parcel.items))
            self._account(parcel)
            await self._ledger("end", name)
        finally:
            self._parcels.discard(task)
            self._idle_since = time.monotonic()
        if not self._parcels:
            await asyncio.sleep(_BEAT_SECONDS / 2)  # an engine that waits on its encoder writes fewer files
        if not self._parcels:
            await self._flush()

    def _account(self, parcel: Parcel) -> None:
        """Put on the parcel what the engine has done since the last one."""
        parcel.busy["engine"], self._busy = self._busy, 0.0
        parcel.idle[self._name] = self._idle
        parcel.counts["engine_loads"], self._unreported_loads = self._unreported_loads, 0
        if (computed := self._engine.computed_tokens) is None:
            parcel.counts["prompt_tokens_computed"] = parcel.counts["prompt_tokens"]
        else:
            parcel.counts["prompt_tokens_computed"], self._reported_tokens = computed - self._reported_tokens, computed

    async def _answer_item(self, item: Item, ask: Callable[..., Awaitable[Answer]], counts: Counter[str]) -> None:
        media = tuple(
            MediaInput(self._resolved.embedding_key(info.key), info, data, self._engine.spec.embedded)
            for info, data in zip(item.infos, item.media, strict=False)
        )

        async def settle(request: Request) -> None:
            try:
                if item.error:
                    raise item.error
                result = await ask(request, media)
                self._answered = True
                if "error" in result and self._resolved.tasks[request.task].config.retry:
                    counts["requests_to_retry"] += 1
                counts["prompt_tokens"] += result["prompt_tokens"]
                counts["completion_tokens"] += result["completion_tokens"]
            except RowError as error:
                result = {"error": error.as_record()}
            counts["requests_failed" if "error" in result else "requests_generated"] += 1
            self._unstored.append(result | {"key": request.key, "run": self._run, "time": time.time()})

        await asyncio.gather(*map(settle, item.requests))
        if not self._engine.spec.embedded:  # the encoder is inside the engine, which is handed each one once
            counts["media_encoded"] += len({part.key for part in media})

    async def _ask_together(self, primers: Primers, request: Request, media: tuple[MediaInput, ...]) -> Answer:
        # A request holds its slot while it waits for a primer, so that it follows at once.
        async with self._slots:
            started = time.perf_counter()
            result = await self._ask(request, media, primers if self._engine.wants_primers else None)
            self._busy += (time.perf_counter() - started) / self._capacity
            return result

    async def _prime(self, primers: Primers, whole: Prompt, lengths: Sequence[int]) -> None:
        """Each prefix is primed once for a parcel. One that the engine still holds costs it a few tokens."""
        for prefix in map(whole.start, lengths):
            name = prefix.adapter, prefix.token_ids, tuple(part.key for part in prefix.media)
            if name not in primers:
                primers[name] = asyncio.create_task(self._engine.prime(prefix, again=hash(name) in self._primed))
                self._primed.append(hash(name))
            with suppress(RowError):  # the request itself will meet it, if it lies in the prefix
                await asyncio.shield(primers[name])

    async def _ask_alone(self, request: Request, media: tuple[MediaInput, ...]) -> Answer:
        """With the engine to itself, so that a death is this request's doing."""
        async with self._alone:
            for _ in range(self._capacity):
                await self._slots.acquire()
            try:
                if await self._ledger("begin", request.key) >= _DEATHS:
                    raise await self._set_aside()
                try:
                    result = await self._ask(request, media)
                except RowError:
                    await self._ledger("end", request.key)
                    raise
                await self._ledger("end", request.key)
                await self._ledger("beat", self._name, True)
                return result
            finally:
                for _ in range(self._capacity):
                    self._slots.release()

    async def _set_aside(self) -> Exception:
        without_answers = await self._ledger("set_aside")
        if without_answers >= _HOPELESS:
            return MmpipeError("The engine dies on every request; the log has its last words.")
        message = f"The engine died {_DEATHS} times while it ran this request alone."
        return RowError("engine_killed", message, transient=without_answers > 1)

    async def _ask(self, request: Request, media: tuple[MediaInput, ...], primers: Primers | None = None) -> Answer:
        seconds, task = self._resolved.job.engine.request_timeout, self._resolved.tasks[request.task]
        try:
            async with asyncio.timeout(seconds):
                if primers is not None and request.shared:
                    await self._prime(primers, Prompt(tuple(request.tokens), media, task.adapter), request.shared)
                return await answer(self._engine, task, request, media)
        except TimeoutError:
            message = f"No answer came within engine.request_timeout ({seconds:g} s)."
            raise RowError("timeout", message, transient=True) from None
        except EngineDeadError:
            await self._flush()
            raise
