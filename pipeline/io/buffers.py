"""Joins arrays' bytes in as few copies as their places in memory allow.

Each copy lets go of the GIL and queues to get it back, which in a busy actor costs more than a small copy does.
"""

from collections.abc import Sequence

import numpy as np


def runs(parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The same bytes in order, with neighbours in memory merged. Valid only while `parts`, flat uint8, are alive."""
    found: list[tuple[np.ndarray, int]] = []
    end: int | None = None
    for part in filter(len, parts):
        address = part.ctypes.data if part.flags.c_contiguous else None
        if address and address == end:
            found[-1] = found[-1][0], found[-1][1] + len(part)
        else:
            found.append((part, 0))
        end = address and address + len(part)
    return [
        np.lib.stride_tricks.as_strided(first, (len(first) + more,), (1,), writeable=False) if more else first
        for first, more in found
    ]
