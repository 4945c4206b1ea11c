"""The actor, beside the driver, through which the driver reaches a chain that is already running."""

import asyncio

import pyarrow as pa

from pipeline.engines.base import EngineSpec
from pipeline.stages.ledger import Ledger
from pipeline.stages.parcels import Order
from pipeline.state.answers import AnswerStore


class Coordinator(Ledger):
    def __init__(self) -> None:
        super().__init__()
        self._changed = asyncio.Condition()
        self._spec: EngineSpec | None = None
        self._orders: dict[int, Order] = {}
        self._posted = 0
        self._closed = False
        self._failure: str | None = None

    async def post_spec(self, spec: EngineSpec) -> None:
        async with self._changed:
            self._spec = spec
            self._changed.notify_all()

    async def spec(self) -> EngineSpec | None:
        """Waits until the plan says what to load. None if it ends with nothing to answer."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._spec or self._closed)
            return None if self._closed else self._spec

    async def post(self, orders: list[Order], unanswered: set[int]) -> None:
        """Keeps only the orders with these numbers."""
        async with self._changed:
            self._orders |= {order.number: order for order in orders}
            self._orders = {number: order for number, order in self._orders.items() if number in unanswered}
            self._posted += len(orders)
            self._changed.notify_all()

    async def order(self, number: int) -> Order | None:
        """Waits for it. None after the last. One that has been answered is empty."""
        async with self._changed:
            await self._changed.wait_for(lambda: number < self._posted or self._closed)
            return None if self._closed else self._orders.get(number, Order(number))

    def give_up(self, reason: str) -> None:
        self._failure = reason

    def failure(self) -> str | None:
        return self._failure

    async def close(self) -> None:
        async with self._changed:
            self._closed = True
            self._changed.notify_all()

    async def store(self, uri: str, answers: pa.Table) -> None:
        await asyncio.to_thread(AnswerStore(uri).add, answers)
