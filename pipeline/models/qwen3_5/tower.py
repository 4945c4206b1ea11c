"""Qwen3.5's tower: a ViT at each image's own size, and an MLP over merged patches."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from pipeline.models.towers.base import Tower
from pipeline.models.towers.grids import Grids, rotary_frequencies, turns_of
from pipeline.models.towers.patches import PatchEmbedding
from pipeline.models.towers.transformer import Names, Shape, Transformer
from pipeline.models.towers.weights import Weights

if TYPE_CHECKING:
    from collections.abc import Sequence

    from pipeline.models.base import Family
    from pipeline.records import Prepared

VISUAL = "model.visual."
NAMES = Names(
    blocks=VISUAL + "blocks",
    attention_norm="norm1",
    qkv=("attn.qkv",),
    attention_out="attn.proj",
    mlp_norm="norm2",
    mlp_in="mlp.linear_fc1",
    mlp_out="mlp.linear_fc2",
    final_norm=VISUAL + "merger.norm",
)


class Qwen35Tower(Tower):
    def __init__(self, family: Family, weights: Weights) -> None:
        super().__init__(weights.device, weights.dtype)
        config = family.checkpoint.config["vision_config"]
        shape = Shape(
            layers=config.get("depth", 27),
            width=config.get("hidden_size", 1152),
            heads=config.get("num_heads", 16),
            mlp=config.get("intermediate_size", 4304),
            eps=1e-6,
            activation=config.get("hidden_act", "gelu_pytorch_tanh"),
            split_rotary=True,
        )
        patch, frames = config.get("patch_size", 16), config.get("temporal_patch_size", 2)
        self.merge = config.get("spatial_merge_size", 2)
        kernel = weights.take(VISUAL + "patch_embed.proj.weight", shape.width, 3, frames, patch, patch)
        self.patches = PatchEmbedding(
            kernel.sum(dim=2),  # a still image is the same in every frame
            weights.take(VISUAL + "patch_embed.proj.bias", shape.width),
            family.image_mean,
            family.image_std,
        )
        count = config.get("num_position_embeddings", 2304)
        self.positions = weights.take(VISUAL + "pos_embed.weight", count, shape.width)
        self.table_side = round(count**0.5)
        theta = (config.get("rope_parameters") or {}).get("rope_theta", 10_000.0)
        self.frequencies = rotary_frequencies(shape.head_size, theta, self.device)
        self.transformer = Transformer(weights, NAMES, shape)
        self.gpu_batch_tokens = self.transformer.shape.gpu_batch_tokens
        self.merged = shape.width * self.merge**2
        self.merger_in = weights.linear(VISUAL + "merger.linear_fc1", self.merged, self.merged)
        self.merger_out = weights.linear(VISUAL + "merger.linear_fc2", self.merged, family.hidden_size)

    def tokens(self, item: Prepared) -> int:
        return item.rows * self.merge**2

    def encode(self, data: torch.Tensor, items: Sequence[Prepared]) -> torch.Tensor:
        grids = Grids([item.grid[1:] for item in items], self.merge, self.device)
        x = self.patches(grids.cut(data, self.patches.side))
        self.transformer.ops.add_blend(x, self.positions, *grids.bilinear(self.table_side, self.table_side))
        angles = grids.place[:, :, None] * self.frequencies  # all the row's pairs, then the column's
        x = self.transformer(x, grids.lengths, turns_of(angles.flatten(1)))
        return self.merger_out(torch.nn.functional.gelu(self.merger_in(x.view(-1, self.merged))))


def load(family: Family, device: torch.device, dtype: torch.dtype) -> Tower:
    with Weights(family, (VISUAL,), device, dtype) as weights:
        return Qwen35Tower(family, weights)
