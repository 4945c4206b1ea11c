"""Python's search for cycles, while many lasting objects are made."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """It would otherwise pass again and again over a long history's records, or over all that a library imports."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def keep_records(stack: ExitStack) -> None:
    """Leave all that exists now out of the search for cycles, until the stack closes."""
    gc.freeze()
    stack.callback(gc.unfreeze)
