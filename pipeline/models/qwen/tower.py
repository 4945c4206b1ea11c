"""What Qwen's towers share: a ViT at each image's own size, and an MLP over merged patches."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from pipeline.models.towers.base import Tower
from pipeline.models.towers.grids import Grids, rotary_frequencies, turns_of
from pipeline.models.towers.patches import PatchEmbedding

if TYPE_CHECKING:
    from collections.abc import Sequence

    from pipeline.models.base import Family
    from pipeline.models.towers.transformer import Transformer
    from pipeline.models.towers.weights import Weights
    from pipeline.records import Prepared


class QwenTower(Tower):
    def __init__(
        self, family: Family, weights: Weights, transformer: Transformer, patches: str, side: int, bias: bool
    ) -> None:
        """`patches` names the convolution over patches of that `side`."""
        super().__init__(weights.device, weights.dtype)
        config, shape = family.checkpoint.config["vision_config"], transformer.shape
        kernel = weights.take(f"{patches}.weight", shape.width, 3, config.get("temporal_patch_size", 2), side, side)
        shift = weights.take(f"{patches}.bias", shape.width) if bias else None
        mean, std, frames = tuple(family.image_mean), tuple(family.image_std), kernel.shape[2]
        self.patches = {
            "image": PatchEmbedding(kernel.sum(dim=2), shift, mean, std),  # it is the same in every frame
            "video": PatchEmbedding(kernel.transpose(1, 2).flatten(1, 2), shift, mean * frames, std * frames),
        }
        theta = (config.get("rope_parameters") or {}).get("rope_theta", 10_000.0)
        self.frequencies = rotary_frequencies(shape.head_size, theta, self.device)
        self.transformer = transformer
        self.gpu_batch_tokens = shape.gpu_batch_tokens
        self.merge = config.get("spatial_merge_size", 2)
        self.merged = shape.width * self.merge**2

    def tokens(self, item: Prepared) -> int:
        return item.rows * self.merge**2

    def embed_patches(self, data: torch.Tensor, items: Sequence[Prepared]) -> tuple[torch.Tensor, Grids]:
        grids, patches = Grids([item.grid[1:] for item in items], self.merge, self.device), self.patches[items[0].kind]
        return patches(grids.cut(data, patches.side, patches.channels)), grids

    def turns(self, place: torch.Tensor) -> torch.Tensor:
        """All the row's pairs, then the column's."""
        return turns_of((place[:, :, None] * self.frequencies).flatten(1))


class Merger:
    def __init__(self, weights: Weights, first: str, second: str, merged: int, hidden: int) -> None:
        self.first = weights.linear(first, merged, merged)
        self.second = weights.linear(second, merged, hidden)

    def __call__(self, normed: torch.Tensor) -> torch.Tensor:
        return self.second(torch.nn.functional.gelu(self.first(normed.view(-1, len(self.first.weight)))))
