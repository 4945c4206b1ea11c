"""Qwen3.5's RMS norm, with its residual sum, as one GPU kernel. Importing this needs Triton.

vLLM runs this model uncompiled, and has no kernel for a norm that scales by one plus its weight. Its dozen separate
steps in float32 move eight times the bytes.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _add_norm(  # type: ignore[no-untyped-def]
    x, residual, weight, out, total, eps, width: tl.constexpr, padded: tl.constexpr, adds: tl.constexpr
):
    columns = tl.arange(0, padded)
    inside, at = columns < width, tl.program_id(0).to(tl.int64) * width + columns
    row = tl.load(x + at, inside, other=0).to(tl.float32)
    if adds:
        row += tl.load(residual + at, inside, other=0).to(tl.float32)
        tl.store(total + at, row, inside)
    scale = 1 + tl.load(weight + columns, inside, other=0).to(tl.float32)
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / width + eps) * scale, inside)


def add_norm(
    x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """The norm of `x`; or, with a residual, the norm of their sum and the sum."""
    x, width, adds = x.contiguous(), x.shape[-1], residual is not None
    out = torch.empty_like(x)
    added, total = (x, out) if residual is None else (residual.contiguous(), torch.empty_like(x))
    if rows := x.numel() // width:
        _add_norm[(rows,)](x, added, weight, out, total, eps, width, triton.next_power_of_2(width), adds)
    return (out, total) if adds else out
