"""Qwen3-VL's tower: Qwen3.5's, with a further merger on each of the blocks that DeepStack taps."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from pipeline.models.qwen3_5.tower import VISUAL, Qwen35Tower
from pipeline.models.qwen3_vl.family import tapped_blocks
from pipeline.models.towers.packing import Packing
from pipeline.models.towers.weights import Weights

if TYPE_CHECKING:
    from collections.abc import Sequence

    from pipeline.models.base import Family
    from pipeline.models.towers.base import Tower
    from pipeline.records import Prepared


class Qwen3VLTower(Qwen35Tower):
    def __init__(self, family: Family, weights: Weights) -> None:
        super().__init__(family, weights)
        self.taps = {}
        for number, block in enumerate(tapped_blocks(family.checkpoint.config)):
            name = f"{VISUAL}deepstack_merger_list.{number}"
            # Unlike the last merger, these normalise a whole square of patches at once.
            offset = self.transformer.blocks[block].next_offset.repeat(self.merge**2)
            norm = weights.layer_norm(f"{name}.norm", self.merged, self.transformer.shape.eps, offset)
            self.taps[block] = norm, self.load_merger(family, weights, name)

    def encode(self, data: torch.Tensor, items: Sequence[Prepared]) -> torch.Tensor:
        x, lengths, turns = self.enter(data, items)
        transformer, packing, tapped = self.transformer, Packing(lengths, self.device), []
        for block in range(transformer.shape.layers):
            transformer.advance(x, [block], packing, turns)
            if block in self.taps:
                norm, merger = self.taps[block]
                tapped.append(merger(transformer.ops.norm(x.view(-1, self.merged), norm)))
        return torch.cat([self.merger(transformer.finish(x)), *tapped], dim=1)


def load(family: Family, device: torch.device, dtype: torch.dtype) -> Tower:
    with Weights(family, (VISUAL,), device, dtype) as weights:
        return Qwen3VLTower(family, weights)
