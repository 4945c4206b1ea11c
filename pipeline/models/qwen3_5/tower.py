"""Qwen3.5's tower, which adds learned positions that it stretches over each image."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from pipeline.models.qwen.tower import Merger, QwenTower
from pipeline.models.towers.transformer import Names, Shape, Transformer
from pipeline.models.towers.weights import Weights

if TYPE_CHECKING:
    from collections.abc import Sequence

    from pipeline.models.base import Family
    from pipeline.models.towers.base import Tower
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


class Qwen35Tower(QwenTower):
    def __init__(self, family: Family, weights: Weights) -> None:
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
        side, transformer = config.get("patch_size", 16), Transformer(weights, NAMES, shape)
        super().__init__(family, weights, transformer, VISUAL + "patch_embed.proj", side, bias=True)
        count = config.get("num_position_embeddings", 2304)
        self.positions = weights.take(VISUAL + "pos_embed.weight", count, shape.width)
        self.table_side = round(count**0.5)
        self.merger = self.load_merger(family, weights, VISUAL + "merger")

    def load_merger(self, family: Family, weights: Weights, name: str) -> Merger:
        return Merger(weights, f"{name}.linear_fc1", f"{name}.linear_fc2", self.merged, family.hidden_size)

    def encode(self, data: torch.Tensor, items: Sequence[Prepared]) -> torch.Tensor:
        return self.merger(self.transformer(*self.enter(data, items)))

    def enter(self, data: torch.Tensor, items: Sequence[Prepared]) -> tuple[torch.Tensor, list[int], torch.Tensor]:
        """The patches' vectors, each image's count of them, and their rotations."""
        x, grids = self.embed_patches(data, items)
        self.transformer.ops.add_blend(x, self.positions, *grids.bilinear(self.table_side, self.table_side))
        return x, grids.lengths, self.turns(grids.place)


def load(family: Family, device: torch.device, dtype: torch.dtype) -> Tower:
    with Weights(family, (VISUAL,), device, dtype) as weights:
        return Qwen35Tower(family, weights)
