"""Chooses between the fused kernels and plain torch."""

from __future__ import annotations

import logging

import torch

from pipeline.models.towers.grids import turns_of
from pipeline.models.towers.ops import Ops, RmsNorm
from pipeline.models.towers.packing import Packing
from pipeline.models.towers.weights import LayerNorm, Linear

log = logging.getLogger(__name__)

TRIAL_LENGTHS = (200, 7, 128)
TOLERANCE = 0.02  # several times the rounding of bfloat16, and far below a wrong result


def choose_ops(heads: int, size: int, device: torch.device, dtype: torch.dtype, gated: bool = False) -> Ops:
    """The fused kernels, if they compile and agree with plain torch on this very device."""
    if device.type == "cpu":
        return Ops()
    try:
        if dtype == torch.float32:
            raise ValueError("they take only bfloat16 and float16")
        from pipeline.models.towers.fused import FusedOps, card_kind

        ops = FusedOps(card_kind(device))
        check(ops, heads, size, device, dtype, gated)
    except Exception as error:  # a missing compiler, an old card, a changed Triton: none need stop a job
        log.warning("The vision encoder runs on plain torch, without its fused kernels: %s", str(error) or repr(error))
        return Ops()
    return ops


def check(ops: Ops, heads: int, size: int, device: torch.device, dtype: torch.dtype, gated: bool = False) -> None:
    """Raises unless `ops` agrees with plain torch on the CPU. This also compiles the kernels of such a block."""
    expected = _trial(Ops(), heads, size, torch.device("cpu"), torch.float32, gated)
    for step, actual in _trial(ops, heads, size, device, dtype, gated).items():
        error = float((actual.cpu() - expected[step]).norm() / expected[step].norm())
        if not error < TOLERANCE:
            raise ValueError(f"their {step} is off by {error:.2g} on this device")


def _trial(
    ops: Ops, heads: int, size: int, device: torch.device, dtype: torch.dtype, gated: bool
) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.randn(shape, generator=generator).bfloat16().to(device, dtype)

    tokens, width, packing = sum(TRIAL_LENGTHS), heads * size, Packing(TRIAL_LENGTHS, device)
    norm = LayerNorm(random(width), random(width), 1e-5, random(width, dtype=torch.float32))
    turns = turns_of(random(tokens, size // 2, dtype=torch.float32))
    blended, picks = random(tokens, width), torch.randint(9, (tokens, 4), generator=generator).to(device)
    ops.add_blend(blended, random(9, width), picks, random(tokens, 4, dtype=torch.float32))
    steps = {
        "blend": blended,
        "norm": ops.norm(random(tokens, width), norm),
        "GELU": ops.linear_gelu(random(tokens, 64), Linear(random(64, 64) / 8, random(64)), "tanh"),
        "attention": ops.attend(random(tokens, 3, heads, size), packing, turns),
        "attention with huge scores": ops.attend(8 * random(tokens, 3, heads, size), packing, None),
    }
    if gated:
        steps["RMS norm"] = ops.norm(random(tokens, width), RmsNorm(norm.weight, norm.eps, norm.offset))
        steps["gate"] = ops.gate(random(tokens, 2 * 192))
    return steps
