"""Process-wide settings for the Ray workers that move pixels and embeddings."""

import ctypes
import gc
import sys
from contextlib import suppress
from functools import cache

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # glibc's malloc.h


@cache
def keep_freed_memory() -> None:
    """By default each picture's buffers go back to the kernel, and the next one's pages all fault in again."""
    with suppress(OSError, AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        for option, mib in ((_M_MMAP_THRESHOLD, 32), (_M_TRIM_THRESHOLD, 256), (_M_TOP_PAD, 16)):
            mallopt(option, mib << 20)


def switch_threads_often() -> None:
    """The thread that feeds a GPU gives up the GIL at every kernel, and would wait 5 ms to get it back."""
    sys.setswitchinterval(0.0002)


@cache
def freeze_imports() -> None:
    """Each full garbage collection would otherwise walk all that torch has imported, and stall the process."""
    gc.freeze()


def collect_garbage_rarely() -> None:
    """For an actor, whose parcels make many objects and few cycles."""
    freeze_imports()
    gc.set_threshold(50_000)
