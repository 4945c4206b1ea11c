"""Step 3, in the engine pool: items to stored answers."""

import asyncio
import threading
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import pyarrow as pa

from pipeline.engines import open_engine
from pipeline.engines.base import EngineSpec
from pipeline.errors import EngineDeadError, MmpipeError, RowError
from pipeline.recipe import Recipe
from pipeline.records import MediaInput
from pipeline.schemas import ANSWERS
from pipeline.stages.parcels import Item, Parcel
from pipeline.tasks.answering import answer

Result = TypeVar("Result")
CallLedger = Callable[..., Awaitable[Any]]  # takes the name of a Ledger method and its arguments

_FLUSH_SECONDS = 10.0
_BEAT_SECONDS = 0.5
_DEATHS = 2  # of a parcel before its requests run alone, and of a lone request before it is set aside
_HOPELESS = 3  # requests set aside before any is answered


class Generator:
    """Called from several threads at once. All their requests meet on the engine's event loop.

    A parcel is acknowledged before its answers are stored, unless it is the last one here. If the process
    dies in between, assembling finds the gap and the requests are asked again.
    """

    def __init__(
        self,
        recipe: Recipe,
        spec: EngineSpec,
        store: Callable[[pa.Table], object],
        run: str,
        capacity: int,
        ledger: CallLedger,
    ) -> None:
        self._recipe, self._store, self._run, self._ledger = recipe, store, run, ledger
        self._name = uuid.uuid4().hex
        self._capacity = capacity
        self._slots = asyncio.Semaphore(capacity)
        self._alone = asyncio.Lock()
        self._flushing = asyncio.Lock()
        self._parcels: set[asyncio.Task[Any]] = set()
        self._unstored: list[dict[str, Any]] = []
        self._answered = self._stopping = False
        self._busy = 0.0  # seconds at full capacity that no parcel has reported yet
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="mmpipe-engine", daemon=True).start()
        self._engine = open_engine(recipe.family, spec)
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

    def use(self, recipe: Recipe, run: str) -> None:
        """Go on with other tasks for the same model. No parcel may be in flight."""
        self._recipe, self._run = recipe, run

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
            if time.monotonic() - flushed >= _FLUSH_SECONDS:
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
        self._parcels.add(task)
        name = "parcel " + parcel.items[0].requests[0]["key"]
        try:
            deaths = await self._ledger("begin", name)
            ask = self._ask_alone if deaths >= _DEATHS else self._ask_together
            await asyncio.gather(*(self._answer_item(item, ask, parcel.counts) for item in parcel.items))
            parcel.busy["engine"], self._busy = self._busy, 0.0
            await self._ledger("end", name)
        finally:
            self._parcels.discard(task)
        if not self._parcels:
            await asyncio.sleep(_BEAT_SECONDS / 2)  # an engine that waits on its encoder writes fewer files
        if not self._parcels:
            await self._flush()

    async def _answer_item(
        self, item: Item, ask: Callable[..., Awaitable[dict[str, Any]]], counts: Counter[str]
    ) -> None:
        media = tuple(
            MediaInput(self._recipe.embedding_key(info.key), info, data, self._engine.spec.embedded)
            for info, data in zip(item.infos, item.media, strict=False)
        )

        async def settle(request: dict[str, Any]) -> None:
            try:
                if item.error:
                    raise item.error
                result = await ask(request, media)
                self._answered = True
                counts["prompt_tokens"] += result["prompt_tokens"]
                counts["completion_tokens"] += result["completion_tokens"]
            except RowError as error:
                result = {"error": error.as_record()}
            counts["requests_failed" if "error" in result else "requests_generated"] += 1
            self._unstored.append(result | {"key": request["key"], "run": self._run, "time": time.time()})

        await asyncio.gather(*map(settle, item.requests))
        if not self._engine.spec.embedded:  # the tower is inside the engine, which is handed each one once
            counts["media_encoded"] += len({part.key for part in media})

    async def _ask_together(self, request: dict[str, Any], media: tuple[MediaInput, ...]) -> dict[str, Any]:
        async with self._slots:
            started = time.perf_counter()
            result = await self._ask(request, media)
            self._busy += (time.perf_counter() - started) / self._capacity
            return result

    async def _ask_alone(self, request: dict[str, Any], media: tuple[MediaInput, ...]) -> dict[str, Any]:
        """With the engine to itself, so that a death is this request's doing."""
        async with self._alone:
            for _ in range(self._capacity):
                await self._slots.acquire()
            try:
                if await self._ledger("begin", request["key"]) >= _DEATHS:
                    raise await self._set_aside()
                try:
                    result = await self._ask(request, media)
                except RowError:
                    await self._ledger("end", request["key"])
                    raise
                await self._ledger("end", request["key"])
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

    async def _ask(self, request: dict[str, Any], media: tuple[MediaInput, ...]) -> dict[str, Any]:
        seconds = self._recipe.job.engine.request_timeout
        try:
            async with asyncio.timeout(seconds):
                return await answer(self._engine, self._recipe.tasks[request["task"]], request, media)
        except TimeoutError:
            message = f"No answer came within engine.request_timeout ({seconds:g} s)."
            raise RowError("timeout", message, transient=True) from None
        except EngineDeadError:
            await self._flush()
            raise
