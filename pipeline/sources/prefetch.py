"""Overlap waits for the network, keeping order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREADS = 16


def map_prefetching(work: Callable[[T], R], items: Iterable[T], waits: Callable[[T], bool]) -> Generator[R, None, None]:
    """`map`, with the items that wait run in threads. If `items` fails, those before the fault still come."""
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(THREADS)
    source = iter(items)
    fault = None
    try:
        while True:
            try:
                item = next(source)
            except StopIteration:
                break
            except Exception as error:
                fault = error
                break
            if not pending and not waits(item):
                yield work(item)
                continue
            pending.append(pool.submit(work, item))
            while pending and (pending[0].done() or len(pending) >= 2 * THREADS):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
    if fault:
        raise fault
