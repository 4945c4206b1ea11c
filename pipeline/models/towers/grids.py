"""Images at their own sizes, packed: each patch's pixels and position, worked out on the device."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

from pipeline.models.towers.base import upload

if TYPE_CHECKING:
    from collections.abc import Sequence

Blend = tuple[torch.Tensor, torch.Tensor]  # the picks and shares that `Ops.add_blend` takes

CUBIC_SHARPNESS = -0.75  # the constant of torch's bicubic interpolation


class Grids:
    """Patches are ordered so that each square of merge * merge is consecutive, ready to become one token."""

    def __init__(self, sizes: Sequence[tuple[int, ...]], merge: int, device: torch.device) -> None:
        """`sizes` holds each image's height and width in patches."""
        self.lengths = [height * width for height, width in sizes]
        starts = np.cumsum(self.lengths) - self.lengths
        table = upload(np.column_stack([self.lengths, starts, sizes]), device)
        total = sum(self.lengths)
        per_patch = table.repeat_interleave(table[:, 0], dim=0, output_size=total)
        self.start, self.size = per_patch[:, 1], per_patch[:, 2:]
        index = torch.arange(total, device=device) - self.start
        square, squares_across = index // merge**2, self.size[:, 1] // merge
        row = square // squares_across * merge + index // merge % merge
        column = square % squares_across * merge + index % merge
        self.place = torch.stack([row, column], dim=1)  # [patches, 2]

    def cut(self, data: torch.Tensor, side: int, channels: int = 3) -> torch.Tensor:
        """The bytes of the [height, width, channels] images to [patches, side, side * channels]."""
        across = self.size[:, 1:]
        top_line = (self.start[:, None] + self.place[:, :1] * across) * side + self.place[:, 1:]
        lines = top_line + torch.arange(side, device=data.device) * across
        # With one index, torch would spend a whole block of GPU threads on each short line.
        return data.view(-1, side * channels)[lines[..., None], torch.arange(side * channels, device=data.device)]

    def bilinear(self, height: int, width: int) -> Blend:
        """Stretches a table of that many rows and columns over each image, corner on corner."""
        scaled = torch.stack([self.place[:, 0] * (height - 1), self.place[:, 1] * (width - 1)], dim=1)
        source = scaled / (self.size - 1).clamp(min=1)
        taps = source.floor()[..., None] + torch.arange(2, device=source.device)
        return _blend(height, width, taps, 1 - (source[..., None] - taps).abs())

    def bicubic(self, height: int, width: int) -> Blend:
        """Stretches a table of that many rows and columns over each image, edge on edge."""
        centres = self.place + 0.5
        source = torch.stack([centres[:, 0] * height, centres[:, 1] * width], dim=1) / self.size - 0.5
        taps = source.floor()[..., None] + torch.arange(-1, 3, device=source.device)
        distance = (source[..., None] - taps).abs()
        near = 1 + distance**2 * ((CUBIC_SHARPNESS + 2) * distance - CUBIC_SHARPNESS - 3)
        far = CUBIC_SHARPNESS * (distance - 1) * (distance - 2) ** 2
        return _blend(height, width, taps, torch.where(distance <= 1, near, far))


def rotary_frequencies(head_size: int, theta: float, device: torch.device) -> torch.Tensor:
    """[head_size / 4]: each of an image's two axes turns half of a head's pairs."""
    return theta ** (torch.arange(0, head_size, 4, device=device) / -head_size)


def turns_of(angles: torch.Tensor) -> torch.Tensor:
    return torch.view_as_complex(torch.stack([angles.cos(), angles.sin()], dim=-1))


def _blend(height: int, width: int, taps: torch.Tensor, shares: torch.Tensor) -> Blend:
    """`taps` and `shares` are [patches, 2, k]: the table's rows and columns to mix, and by how much."""
    rows, columns = taps[:, 0].long().clamp(0, height - 1), taps[:, 1].long().clamp(0, width - 1)
    picks = rows[:, :, None] * width + columns[:, None]
    return picks.flatten(1), (shares[:, 0, :, None] * shares[:, 1, None]).flatten(1)
