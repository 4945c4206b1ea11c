"""From uint8 pixels to patch embeddings, and from patches to merged tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from pipeline.models.towers.weights import Linear

if TYPE_CHECKING:
    from collections.abc import Sequence

# A GPU's fast matmuls need rows that are a multiple of 16 bytes long.
ROW_ALIGNMENT = 8


class PatchEmbedding:
    """Normalises patches and applies the checkpoint's convolution to them as one matmul."""

    def __init__(
        self, kernel: torch.Tensor, bias: torch.Tensor | None, mean: Sequence[float], std: Sequence[float]
    ) -> None:
        """`kernel` is [width, channels, side, side]."""
        self.channels, self.side = kernel.shape[1:3]
        weight = kernel.permute(0, 2, 3, 1).flatten(1)
        self.linear = Linear(F.pad(weight, (0, -weight.shape[1] % ROW_ALIGNMENT)).contiguous(), bias)
        means, stds = torch.tensor([mean, std], device=kernel.device).repeat(1, self.side**2)
        self.scale = 1 / (255 * stds)
        self.shift = -means / stds

    def __call__(self, patches: torch.Tensor) -> torch.Tensor:
        """[patches, side, side, channels] uint8, in any shape of that order, to [patches, width]."""
        values = len(self.scale)
        pixels = patches.reshape(-1, values)
        normalised = self.linear.weight.new_empty(len(pixels), self.linear.weight.shape[1])
        normalised[:, values:] = 0
        torch.addcmul(self.shift, pixels, self.scale, out=normalised[:, :values])
        return self.linear(normalised)

    def of_tiles(self, data: torch.Tensor, tile: int) -> torch.Tensor:
        """The bytes of [tiles, tile, tile, 3] to [tiles, patches, width], row by row."""
        count = tile // self.side
        covered = data.view(-1, tile, tile, 3)[:, : count * self.side, : count * self.side]
        patches = covered.unflatten(2, (count, self.side)).unflatten(1, (count, self.side)).transpose(2, 3)
        return self(patches).unflatten(0, (-1, count * count))


def merge_neighbours(x: torch.Tensor, side: int, merge: int) -> torch.Tensor:
    """[tiles, side * side, width] to one token for each square of merge * merge patches."""
    squares = x.unflatten(1, (side // merge, merge, side // merge, merge)).transpose(2, 3)
    return squares.reshape(-1, merge * merge * x.shape[-1])
