"""Enlarges a picture on the tower's device, to the very pixels that Pillow's Lanczos filter gives.

On the host that would take most of the time, and make four times the bytes to move.
"""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F

from pipeline.models.towers.base import upload

_LOBES = 3
_ONE = 1 << 22  # Pillow's weights are multiples of one over this, so that their sums are exact in float64


def enlarge(image: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """[height, width, 3] uint8. Neither side may shrink."""
    if image.shape[:2] == (height, width):
        return image
    return _stretch(_stretch(image.transpose(0, 1), width).transpose(0, 1), height)


def _stretch(image: torch.Tensor, length: int) -> torch.Tensor:
    """Along the first axis."""
    sources, weights = _taps(len(image), length, image.device)
    lines = image.to(torch.float64, memory_format=torch.contiguous_format).flatten(1)
    mixed = F.embedding_bag(sources, lines, mode="sum", per_sample_weights=weights)
    return mixed.add_(0.5).clamp_(0, 255).to(torch.uint8).unflatten(1, image.shape[1:])


@lru_cache(1024)
def _taps(before: int, after: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """For each new line, the old ones that it is mixed from, and their weights."""
    centres = (np.arange(after)[:, None] + 0.5) * (before / after)
    sources = np.floor(centres - _LOBES + 0.5) + np.arange(2 * _LOBES)
    distances = sources - centres + 0.5
    weights = np.sinc(distances) * np.sinc(distances / _LOBES) * ((sources >= 0) & (sources < before))
    weights = np.round(weights / weights.sum(1, keepdims=True) * _ONE) / _ONE
    return upload(sources.clip(0, before - 1).astype(np.int32), device), upload(weights, device)
