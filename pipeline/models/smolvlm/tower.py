"""SmolVLM's and Idefics3's tower: SigLIP on square tiles, a pixel shuffle and one projection."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.models.towers.base import Tower
from pipeline.models.towers.patches import PatchEmbedding, merge_neighbours
from pipeline.models.towers.transformer import Names, Shape, Transformer
from pipeline.models.towers.weights import Weights

if TYPE_CHECKING:
    from collections.abc import Sequence

    import torch

    from pipeline.models.base import Family
    from pipeline.records import Prepared

VISION = "model.vision_model."
CONNECTOR = "model.connector."
NAMES = Names(
    blocks=VISION + "encoder.layers",
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.out_proj",
    mlp_norm="layer_norm2",
    mlp_in="mlp.fc1",
    mlp_out="mlp.fc2",
    final_norm=VISION + "post_layernorm",
)


class SmolVLMTower(Tower):
    def __init__(self, family: Family, weights: Weights) -> None:
        super().__init__(weights.device, weights.dtype)
        # Published configs leave out the values that equal transformers' defaults.
        config = family.checkpoint.config["vision_config"]
        shape = Shape(
            layers=config.get("num_hidden_layers", 12),
            width=config.get("hidden_size", 1152),
            heads=config.get("num_attention_heads", 16),
            mlp=config.get("intermediate_size", 3072),
            eps=config.get("layer_norm_eps", 1e-6),
            activation=config.get("hidden_act", "gelu_pytorch_tanh"),
        )
        patch = config.get("patch_size", 32)
        self.tile = config.get("image_size", 224)
        self.side = self.tile // patch
        self.merge = family.checkpoint.config.get("scale_factor", 2)
        self.patches = PatchEmbedding(
            weights.take(VISION + "embeddings.patch_embedding.weight", shape.width, 3, patch, patch),
            weights.take(VISION + "embeddings.patch_embedding.bias", shape.width),
            family.image_mean,
            family.image_std,
        )
        self.positions = weights.take(VISION + "embeddings.position_embedding.weight", self.side**2, shape.width)
        self.transformer = Transformer(weights, NAMES, shape)
        self.gpu_batch_tokens = self.transformer.shape.gpu_batch_tokens
        self.projection = weights.linear(
            CONNECTOR + "modality_projection.proj",
            shape.width * self.merge**2,
            family.hidden_size,
            bias=False,
        )

    def tokens(self, item: Prepared) -> int:
        return len(item.data) * self.side**2

    def encode(self, data: torch.Tensor, items: Sequence[Prepared]) -> torch.Tensor:
        tiles = self.patches.of_tiles(data, self.tile).add_(self.positions)
        x = self.transformer(tiles.flatten(0, 1), [self.side**2] * len(tiles))
        return self.projection(merge_neighbours(x.view_as(tiles), self.side, self.merge))


def load(family: Family, device: torch.device, dtype: torch.dtype) -> Tower:
    with Weights(family, (VISION, CONNECTOR), device, dtype) as weights:
        return SmolVLMTower(family, weights)
