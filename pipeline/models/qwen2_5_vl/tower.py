"""Qwen2.5-VL's tower: most of its blocks attend within small windows, and a few across the image."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch

from pipeline.models.qwen.tower import Merger, QwenTower
from pipeline.models.towers.base import Tower, upload
from pipeline.models.towers.packing import Packing
from pipeline.models.towers.transformer import Names, Shape, Transformer
from pipeline.models.towers.weights import Weights

if TYPE_CHECKING:
    from collections.abc import Sequence

    from pipeline.models.base import Family
    from pipeline.records import Prepared

PUBLISHED, RESAVED = "visual.", "model.visual."  # some releases of transformers save a tuned model under the second


class Qwen25VLTower(QwenTower):
    def __init__(self, family: Family, weights: Weights, visual: str) -> None:
        config = family.checkpoint.config["vision_config"]
        shape = Shape(
            layers=config.get("depth", 32),
            width=config.get("hidden_size", 3584),
            heads=config.get("num_heads", 16),
            mlp=config.get("intermediate_size", 3420),
            eps=1e-6,
            activation=config.get("hidden_act", "silu"),
            split_rotary=True,
            gated=True,
        )
        names = Names(
            blocks=visual + "blocks",
            attention_norm="norm1",
            qkv=("attn.qkv",),
            attention_out="attn.proj",
            mlp_norm="norm2",
            mlp_gate="mlp.gate_proj",
            mlp_in="mlp.up_proj",
            mlp_out="mlp.down_proj",
            final_norm=visual + "merger.ln_q",
        )
        side, transformer = config.get("patch_size", 14), Transformer(weights, names, shape)
        super().__init__(family, weights, transformer, visual + "patch_embed.proj", side, bias=False)
        self.window = config.get("window_size", 112) // side // self.merge  # its side, in merged squares
        self.whole_blocks = set(config.get("fullatt_block_indexes", (7, 15, 23, 31)))
        self.merger = Merger(weights, visual + "merger.mlp.0", visual + "merger.mlp.2", self.merged, family.hidden_size)

    def encode(self, data: torch.Tensor, items: Sequence[Prepared]) -> torch.Tensor:
        x, grids = self.embed_patches(data, items)
        order, windows = self.by_window(items)

        def gathered(patches: torch.Tensor) -> torch.Tensor:
            return patches.unflatten(0, (len(order), -1))[order].flatten(0, 1)

        x, turns = gathered(x), self.turns(gathered(grids.place))
        whole = Packing(grids.lengths, self.device)
        for block in range(self.transformer.shape.layers):
            self.transformer.advance(x, [block], whole if block in self.whole_blocks else windows, turns)
        rows = self.merger(self.transformer.finish(x))
        return torch.empty_like(rows).index_copy_(0, order, rows)

    def by_window(self, items: Sequence[Prepared]) -> tuple[torch.Tensor, Packing]:
        """The order of merged squares in which each window is consecutive, as each image still is."""
        orders, lengths, start = [], [], 0
        for item in items:
            order, sizes = _windows(item.grid[1] // self.merge, item.grid[2] // self.merge, self.window)
            orders.append(order + start)
            lengths += (sizes * self.merge**2).tolist()
            start += item.rows
        return upload(np.concatenate(orders), self.device), Packing(lengths, self.device)


@lru_cache(maxsize=1024)
def _windows(rows: int, columns: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    """One image's order, and its windows' sizes. Equal sizes lie together, so that plain torch batches them."""
    window = (np.arange(rows)[:, None] // side * -(-columns // side) + np.arange(columns) // side).ravel()
    sizes = np.bincount(window)
    return np.lexsort((window, sizes[window])), np.sort(sizes)


def load(family: Family, device: torch.device, dtype: torch.dtype) -> Tower:
    probe = RESAVED + "merger.ln_q.weight"
    visual = RESAVED if probe in family.checkpoint.tensors((probe,)) else PUBLISHED
    with Weights(family, (visual,), device, dtype) as weights:
        return Qwen25VLTower(family, weights, visual)
