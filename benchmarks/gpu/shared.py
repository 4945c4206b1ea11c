"""Values cross between processes as one block of shared memory. Torch would open a socket for each tensor in them."""

import io
import pickle
from itertools import accumulate
from typing import Any

import numpy as np
import torch

Packed = tuple[bytes, torch.Tensor, list[int]]

_ALIGNMENT = 16


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        return _tensor, (value.contiguous().view(-1).view(torch.uint8).numpy(), value.dtype, tuple(value.shape))


def _tensor(data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)


def pack(value: Any) -> Packed:
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(file, 5, buffer_callback=buffers.append).dump(value)
    sizes = [buffer.raw().nbytes for buffer in buffers]
    block = torch.empty(sum(map(_padded, sizes)), dtype=torch.uint8).share_memory_()
    for place, buffer in zip(_places(block, sizes), buffers, strict=True):
        place[:] = buffer.raw()
    return file.getvalue(), block, sizes


def unpack(packed: Packed) -> Any:
    data, block, sizes = packed
    return pickle.loads(data, buffers=_places(block, sizes))


def _places(block: torch.Tensor, sizes: list[int]) -> list[np.ndarray]:
    starts = accumulate(map(_padded, sizes), initial=0)
    return [block.numpy()[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT
