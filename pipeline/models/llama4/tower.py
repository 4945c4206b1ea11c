"""Llama 4's tower: a ViT on square tiles, a pixel shuffle, an adapter MLP and one projection."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from pipeline.models.towers.base import Tower
from pipeline.models.towers.grids import rotary_frequencies, turns_of
from pipeline.models.towers.patches import PatchEmbedding, merge_neighbours
from pipeline.models.towers.transformer import Names, Shape, Transformer
from pipeline.models.towers.weights import Weights

if TYPE_CHECKING:
    from collections.abc import Sequence

    from pipeline.models.base import Family
    from pipeline.records import Prepared

VISION = "vision_model."
PROJECTOR = "multi_modal_projector."
NAMES = Names(
    blocks=VISION + "model.layers",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_in="mlp.fc1",
    mlp_out="mlp.fc2",
    final_norm=VISION + "layernorm_post",
)


class Llama4Tower(Tower):
    def __init__(self, family: Family, weights: Weights) -> None:
        super().__init__(weights.device, weights.dtype)
        config = family.checkpoint.config["vision_config"]
        shape = Shape(
            layers=config.get("num_hidden_layers", 34),
            width=config.get("hidden_size", 768),
            heads=config.get("num_attention_heads", 16),
            mlp=config.get("intermediate_size", 5632),
            eps=1e-5,
            activation="gelu",
        )
        patch = config.get("patch_size", 14)
        self.tile = config.get("image_size", 448)
        self.side = self.tile // patch
        self.length = self.side**2 + 1  # the class token comes last
        self.merge = round(1 / config.get("pixel_shuffle_ratio", 0.5))
        kernel = weights.take(VISION + "patch_embedding.linear.weight", shape.width, 3 * patch**2)
        self.patches = PatchEmbedding(kernel.view(-1, 3, patch, patch), None, family.image_mean, family.image_std)
        self.class_token = weights.take(VISION + "class_embedding", shape.width)
        self.positions = weights.take(VISION + "positional_embedding_vlm", self.length, shape.width)
        theta = (config.get("rope_parameters") or config).get("rope_theta", 10_000.0)
        self.turns = _tile_turns(self.side, rotary_frequencies(shape.head_size, theta, self.device))
        self.first_norm = weights.layer_norm(VISION + "layernorm_pre", shape.width, shape.eps)
        self.transformer = Transformer(weights, NAMES, shape)
        self.gpu_batch_tokens = self.transformer.shape.gpu_batch_tokens
        adapter = VISION + "vision_adapter.mlp."
        inner, outer = config.get("projector_input_dim", 4096), config.get("projector_output_dim", 4096)
        self.adapter_in = weights.linear(adapter + "fc1", shape.width * self.merge**2, inner, bias=False)
        self.adapter_out = weights.linear(adapter + "fc2", inner, outer, bias=False)
        self.projection = weights.linear(PROJECTOR + "linear_1", outer, family.hidden_size, bias=False)

    def tokens(self, item: Prepared) -> int:
        return len(item.data) * self.length

    def encode(self, data: torch.Tensor, items: Sequence[Prepared]) -> torch.Tensor:
        tiles = self.patches.of_tiles(data, self.tile)
        count = len(tiles)
        tiles = torch.cat([tiles, self.class_token.expand(count, 1, -1)], dim=1).add_(self.positions)
        x = self.transformer.ops.norm(tiles.flatten(0, 1), self.first_norm)
        x = self.transformer(x, [self.length] * count, self.turns.repeat(count, 1))
        x = merge_neighbours(x.view_as(tiles)[:, :-1], self.side, self.merge)
        return self.projection(F.gelu(self.adapter_out(F.gelu(self.adapter_in(x)))))


def _tile_turns(side: int, frequencies: torch.Tensor) -> torch.Tensor:
    """All the column's pairs, then the row's. Both count from 1, and the class token is at 0."""
    steps = torch.arange(1, side + 1, device=frequencies.device)
    places = F.pad(torch.cartesian_prod(steps, steps).flip(1), (0, 0, 0, 1))
    return turns_of((places[:, :, None] * frequencies).flatten(1))


def load(family: Family, device: torch.device, dtype: torch.dtype) -> Tower:
    with Weights(family, (VISION, PROJECTOR), device, dtype) as weights:
        return Llama4Tower(family, weights)
