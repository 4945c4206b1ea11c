"""The steps of a transformer block in plain torch, for any device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch
import torch.nn.functional as F

if TYPE_CHECKING:
    from pipeline.models.towers.packing import Packing
    from pipeline.models.towers.weights import LayerNorm, Linear

Gelu = Literal["none", "tanh"]  # torch's names for the exact and the approximate form


@dataclass(frozen=True)
class RmsNorm:
    weight: torch.Tensor
    eps: float
    offset: torch.Tensor  # float32, added to the input first


class Ops:
    name = "plain"

    def norm(self, x: torch.Tensor, norm: LayerNorm | RmsNorm) -> torch.Tensor:
        if isinstance(norm, RmsNorm):
            return F.rms_norm(x + norm.offset, x.shape[1:], norm.weight.float(), norm.eps).to(x.dtype)
        wide = F.layer_norm(x + norm.offset, x.shape[1:], norm.weight.float(), norm.bias.float(), norm.eps)
        return wide.to(x.dtype)

    def add_blend(self, x: torch.Tensor, table: torch.Tensor, picks: torch.Tensor, shares: torch.Tensor) -> None:
        """Add to each row of x the table's rows `picks`, weighted by `shares`. Both are [tokens, taps]."""
        x += F.embedding_bag(picks, table.float(), per_sample_weights=shares, mode="sum")

    def linear_gelu(self, x: torch.Tensor, linear: Linear, form: Gelu) -> torch.Tensor:
        return torch.ops.aten.gelu_(linear(x), approximate=form)

    def gate(self, x: torch.Tensor) -> torch.Tensor:
        """The SiLU of each row's first half, times its second half."""
        gate, values = x.chunk(2, dim=1)
        return F.silu(gate).mul_(values)

    def attend(self, qkv: torch.Tensor, packing: Packing, turns: torch.Tensor | None) -> torch.Tensor:
        """Attention within each sequence: [tokens, 3, heads, size] to [tokens, heads * size].

        `turns` is [tokens, size / 2] complex64. It rotates neighbouring pairs of q and k, overwriting qkv.
        """
        _, _, heads, size = qkv.shape
        if turns is not None:
            pairs = qkv[:, :2].unflatten(-1, (-1, 2))
            pairs.copy_(torch.view_as_real(torch.view_as_complex(pairs.float()) * turns[:, None, None]))
        parts = []
        for tokens, length in packing.runs():
            q, k, v = qkv[tokens].view(-1, length, 3, heads, size).permute(2, 0, 3, 1, 4)
            parts.append(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(-1, heads * size))
        return parts[0] if len(parts) == 1 else torch.cat(parts)
