"""The pre-norm transformer that every ViT here is, over sequences packed end to end."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from pipeline.errors import MmpipeError
from pipeline.models.towers.ops import Gelu, Ops, RmsNorm
from pipeline.models.towers.packing import Packing
from pipeline.models.towers.tuning import choose_ops
from pipeline.models.towers.weights import LayerNorm, Linear, Weights

if TYPE_CHECKING:
    from collections.abc import Sequence

GELU_FORMS: dict[str, Gelu] = {"gelu": "none", "gelu_pytorch_tanh": "tanh", "gelu_new": "tanh"}

# On a CPU, larger activations fall out of the cache and are paged in afresh at every step.
CPU_PART_TOKENS = 2048

# A gated MLP is padded to a multiple of this. A GPU has no fast matmul for a width such as 3,420.
MLP_ALIGNMENT = 64


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    mlp: int
    eps: float
    activation: str  # as a Hugging Face config names it
    split_rotary: bool = False  # the checkpoint rotates a head's two halves, not neighbouring pairs
    gated: bool = False  # as in Llama: RMS norms, and an MLP with a SiLU gate

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def gpu_batch_tokens(self) -> int:
        """A batch must last about 100 ms, or an actor that also moves parcels cannot launch its kernels in time."""
        return 262_144 if self.layers * self.width**2 < 10**7 else 65_536


@dataclass(frozen=True)
class Names:
    """Where a checkpoint keeps the weights. Those of a block are under `{blocks}.{index}`."""

    blocks: str
    attention_norm: str
    qkv: tuple[str, ...]  # one fused layer, or three
    attention_out: str
    mlp_norm: str
    mlp_in: str
    mlp_out: str
    final_norm: str
    mlp_gate: str = ""


class Block:
    """Its output matmuls add straight into the residual stream, which leaves no room for their biases.

    The stream therefore lacks the sum of those biases so far, and each norm adds that offset as it reads.
    """

    def __init__(self, weights: Weights, names: Names, index: int, shape: Shape, offset: torch.Tensor) -> None:
        at, width = f"{names.blocks}.{index}.", shape.width
        self.shape = shape
        self.attention_norm = _load_norm(weights, at + names.attention_norm, shape, offset)
        self.qkv = _load_qkv(weights, [at + name for name in names.qkv], shape)
        self.attention_out = weights.take(f"{at}{names.attention_out}.weight", width, width)
        offset = offset + weights.take(f"{at}{names.attention_out}.bias", width)
        self.mlp_norm = _load_norm(weights, at + names.mlp_norm, shape, offset)
        self.mlp_out = weights.take(f"{at}{names.mlp_out}.weight", width, shape.mlp)
        if shape.gated:
            spare = -shape.mlp % MLP_ALIGNMENT
            self.mlp_in = _load_gated(weights, [at + names.mlp_gate, at + names.mlp_in], shape, spare)
            self.mlp_out = F.pad(self.mlp_out, (0, spare))
        else:
            self.mlp_in = weights.linear(at + names.mlp_in, width, shape.mlp)
        self.next_offset = offset + weights.take(f"{at}{names.mlp_out}.bias", width)

    def update(self, x: torch.Tensor, ops: Ops, packing: Packing, turns: torch.Tensor | None) -> None:
        qkv = self.qkv(ops.norm(x, self.attention_norm))
        attended = ops.attend(qkv.view(len(x), 3, self.shape.heads, -1), packing, turns)
        x.addmm_(attended, self.attention_out.T)
        del qkv, attended
        normed = ops.norm(x, self.mlp_norm)
        if self.shape.gated:
            inner = ops.gate(self.mlp_in(normed))
        else:
            inner = ops.linear_gelu(normed, self.mlp_in, GELU_FORMS[self.shape.activation])
        x.addmm_(inner, self.mlp_out.T)


class Transformer:
    def __init__(self, weights: Weights, names: Names, shape: Shape) -> None:
        if shape.activation not in (("silu",) if shape.gated else GELU_FORMS):
            raise MmpipeError(
                f"mmpipe cannot run a vision encoder whose activation is {shape.activation}; set encoder.mode: engine."
            )
        self.shape = shape
        self.blocks: list[Block] = []
        offset = torch.zeros(shape.width, dtype=torch.float32, device=weights.device)
        for index in range(shape.layers):
            self.blocks.append(Block(weights, names, index, shape, offset))
            offset = self.blocks[-1].next_offset
        self.final_norm = _load_norm(weights, names.final_norm, shape, offset)
        self.ops = choose_ops(shape.heads, shape.head_size, weights.device, weights.dtype, shape.gated)

    def __call__(self, x: torch.Tensor, lengths: Sequence[int], turns: torch.Tensor | None = None) -> torch.Tensor:
        """[tokens, width] through the blocks and the final norm. x is overwritten."""
        self.advance(x, range(self.shape.layers), Packing(lengths, x.device), turns)
        return self.finish(x)

    def advance(self, x: torch.Tensor, blocks: Sequence[int], whole: Packing, turns: torch.Tensor | None) -> None:
        """Takes x through these blocks, in place. It then lacks the last one's `next_offset`."""
        for tokens, packing in whole.split(CPU_PART_TOKENS) if x.is_cpu else [(slice(None), whole)]:
            part, part_turns = x[tokens], None if turns is None else turns[tokens]
            for index in blocks:
                self.blocks[index].update(part, self.ops, packing, part_turns)

    def finish(self, x: torch.Tensor) -> torch.Tensor:
        return self.ops.norm(x, self.final_norm)


def _load_norm(weights: Weights, name: str, shape: Shape, offset: torch.Tensor) -> LayerNorm | RmsNorm:
    if shape.gated:
        return RmsNorm(weights.take(f"{name}.weight", shape.width), shape.eps, offset)
    return weights.layer_norm(name, shape.width, shape.eps, offset)


def _load_gated(weights: Weights, names: Sequence[str], shape: Shape, spare: int) -> Linear:
    """The gate and the MLP's input as one layer, with `spare` outputs of zero after each."""
    weight = [F.pad(weights.take(f"{name}.weight", shape.mlp, shape.width), (0, 0, 0, spare)) for name in names]
    bias = [F.pad(weights.take(f"{name}.bias", shape.mlp), (0, spare)) for name in names]
    return Linear(torch.cat(weight), torch.cat(bias))


def _load_qkv(weights: Weights, names: Sequence[str], shape: Shape) -> Linear:
    outputs = 3 * shape.width // len(names)
    weight = torch.cat([weights.take(f"{name}.weight", outputs, shape.width) for name in names])
    bias = torch.cat([weights.take(f"{name}.bias", outputs) for name in names])
    if not shape.split_rotary:
        return Linear(weight, bias)
    # Reordering q and k alike leaves their products unchanged, and lets one rotation serve all towers.
    q, k, v = torch.arange(3 * shape.width, device=weight.device).view(3, shape.heads, 2, -1)
    order = torch.cat([q.mT.flatten(), k.mT.flatten(), v.flatten()])
    return Linear(weight[order], bias[order])
