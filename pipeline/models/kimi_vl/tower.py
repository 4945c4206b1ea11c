"""Kimi-VL's tower: MoonViT at each image's own size, and an MLP over merged patches."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from pipeline.errors import MmpipeError
from pipeline.models.towers.base import Tower
from pipeline.models.towers.grids import Grids, rotary_frequencies, turns_of
from pipeline.models.towers.patches import PatchEmbedding
from pipeline.models.towers.transformer import Names, Shape, Transformer
from pipeline.models.towers.weights import Weights

if TYPE_CHECKING:
    from collections.abc import Sequence

    from pipeline.models.base import Family
    from pipeline.records import Prepared

VISION = "vision_tower."
PROJECTOR = "multi_modal_projector."
NAMES = Names(
    blocks=VISION + "encoder.blocks",
    attention_norm="norm0",
    qkv=("wqkv",),
    attention_out="wo",
    mlp_norm="norm1",
    mlp_in="mlp.fc0",
    mlp_out="mlp.fc1",
    final_norm=VISION + "encoder.final_layernorm",
)


class KimiVLTower(Tower):
    def __init__(self, family: Family, weights: Weights) -> None:
        super().__init__(weights.device, weights.dtype)
        config = family.checkpoint.config["vision_config"]
        shape = Shape(
            layers=config.get("num_hidden_layers", 27),
            width=config.get("hidden_size", 1152),
            heads=config.get("num_attention_heads", 16),
            mlp=config.get("intermediate_size", 4304),
            eps=1e-5,
            activation="gelu_pytorch_tanh",
        )
        patch = config.get("patch_size", 14)
        self.merge, merge_across = config.get("merge_kernel_size", (2, 2))
        if self.merge != merge_across:
            raise MmpipeError("The encoder pool merges only squares of patches; set encoder.mode: engine.")
        self.patches = PatchEmbedding(
            weights.take(VISION + "patch_embed.proj.weight", shape.width, 3, patch, patch),
            weights.take(VISION + "patch_embed.proj.bias", shape.width),
            family.image_mean,
            family.image_std,
        )
        self.table = config.get("init_pos_emb_height", 64), config.get("init_pos_emb_width", 64)
        positions = weights.take(VISION + "patch_embed.pos_emb.weight", *self.table, shape.width)
        self.positions = positions.flatten(0, 1)
        self.frequencies = rotary_frequencies(shape.head_size, 10_000.0, self.device)
        self.transformer = Transformer(weights, NAMES, shape)
        self.gpu_batch_tokens = self.transformer.shape.gpu_batch_tokens
        self.merged = shape.width * self.merge**2
        self.projector_norm = weights.layer_norm(PROJECTOR + "pre_norm", shape.width, 1e-5)
        self.projector_in = weights.linear(PROJECTOR + "linear_1", self.merged, self.merged)
        self.projector_out = weights.linear(PROJECTOR + "linear_2", self.merged, family.hidden_size)

    def tokens(self, item: Prepared) -> int:
        return item.rows * self.merge**2

    def encode(self, data: torch.Tensor, items: Sequence[Prepared]) -> torch.Tensor:
        grids = Grids([item.grid for item in items], self.merge, self.device)
        x = self.patches(grids.cut(data, self.patches.side))
        self.transformer.ops.add_blend(x, self.positions, *grids.bicubic(*self.table))
        angles = grids.place.flip(1)[:, None] * self.frequencies[:, None]  # column and row pairs alternate
        x = self.transformer(x, grids.lengths, turns_of(angles.flatten(1)))
        x = self.transformer.ops.norm(x, self.projector_norm)
        return self.projector_out(torch.nn.functional.gelu(self.projector_in(x.view(-1, self.merged))))


def load(family: Family, device: torch.device, dtype: torch.dtype) -> Tower:
    with Weights(family, (VISION, PROJECTOR), device, dtype) as weights:
        return KimiVLTower(family, weights)
