"""The steps of a transformer block as fused GPU kernels. Importing this needs Triton."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import triton

from pipeline.models.towers import attention, kernels
from pipeline.models.towers.ops import Gelu, Ops, RmsNorm

if TYPE_CHECKING:
    from pipeline.models.towers.packing import Packing
    from pipeline.models.towers.weights import LayerNorm, Linear

QUERIES, KEYS = 128, 64  # tokens in one step of attention
ATTENTION_OPTIONS = {
    "hopper": {"num_warps": 8, "num_stages": 3, "maxnreg": 128},  # two programs fit on a multiprocessor
    "nvidia": {"num_warps": 8, "num_stages": 2},
    "amd": {"num_warps": 4, "num_stages": 1},
}
ROTATED_GROUPS = 256
WARP_COLUMNS = 1024  # the most of a row that one warp keeps in its registers
SMALLEST_TAIL = 16  # the shortest product that the matrix units take


class FusedOps(Ops):
    name = "fused"

    def __init__(self, card: str) -> None:
        self.attention_options = ATTENTION_OPTIONS[card]

    def norm(self, x: torch.Tensor, norm: LayerNorm | RmsNorm) -> torch.Tensor:
        out, width = torch.empty_like(x), x.shape[1]
        columns = triton.next_power_of_2(width)
        warps = max(2, columns // WARP_COLUMNS)
        if isinstance(norm, RmsNorm):
            kernels.rms_norm[(len(x),)](x, norm.offset, norm.weight, out, norm.eps, width, columns, num_warps=warps)
        else:
            kernels.layer_norm[(len(x),)](
                x, norm.offset, norm.weight, norm.bias, out, norm.eps, width, columns, num_warps=warps
            )
        return out

    def add_blend(self, x: torch.Tensor, table: torch.Tensor, picks: torch.Tensor, shares: torch.Tensor) -> None:
        width = x.shape[1]
        kernels.add_blend[(len(x),)](
            x, table, picks, shares, picks.shape[1], width, triton.next_power_of_2(width), num_warps=2
        )

    def linear_gelu(self, x: torch.Tensor, linear: Linear, form: Gelu) -> torch.Tensor:
        # The matmul's own GELU is the tanh form. It is within 5e-4 of the exact one, which bfloat16 hides.
        if linear.bias is None or (form != "tanh" and x.dtype != torch.bfloat16):
            return super().linear_gelu(x, linear, form)
        return torch._addmm_activation(linear.bias, x, linear.weight.T, use_gelu=True)

    def gate(self, x: torch.Tensor) -> torch.Tensor:
        width = x.shape[1] // 2
        out = x.new_empty(len(x), width)
        kernels.gate[(len(x),)](x, out, width, triton.next_power_of_2(width), num_warps=8)
        return out

    def attend(self, qkv: torch.Tensor, packing: Packing, turns: torch.Tensor | None) -> torch.Tensor:
        tokens, _, heads, size = qkv.shape
        width = heads * size
        if turns is not None:
            programs = triton.cdiv(tokens * 2 * width, 8 * ROTATED_GROUPS)
            kernels.rotate[(programs,)](qkv, torch.view_as_real(turns), tokens, width, size, ROTATED_GROUPS)
        blocks, out = packing.blocks(QUERIES), qkv.new_empty(tokens, width)
        attention.attend[(len(blocks) * heads,)](
            qkv, blocks, out, heads, size, *split_head(size), QUERIES, KEYS, **self.attention_options
        )
        return out


def card_kind(device: torch.device) -> str:
    if torch.version.hip:
        return "amd"
    return "hopper" if torch.cuda.get_device_capability(device)[0] == 9 else "nvidia"


def split_head(size: int) -> tuple[int, int]:
    if size % 8 or size < SMALLEST_TAIL:
        raise ValueError(f"the head size {size} is not a multiple of 8 from {SMALLEST_TAIL} up")
    main = 1 << (size.bit_length() - 1)
    return main, 0 if main == size else max(SMALLEST_TAIL, triton.next_power_of_2(size - main))
