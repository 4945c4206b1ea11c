"""The pre-norm transformer that every ViT here is, over sequences packed end to end."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from pipeline.errors import MmpipeError
from pipeline.models.towers.ops import Gelu, Ops
from pipeline.models.towers.packing import Packing
from pipeline.models.towers.tuning import choose_ops
from pipeline.models.towers.weights import Linear, Weights

if TYPE_CHECKING:
    from collections.abc import Sequence

GELU_FORMS: dict[str, Gelu] = {"gelu": "none", "gelu_pytorch_tanh": "tanh", "gelu_new": "tanh"}

# On a CPU, larger activations fall out of the cache and are paged in afresh at every step.
CPU_PART_TOKENS = 2048


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    mlp: int
    eps: float
    activation: str  # as a Hugging Face config names it
    split_rotary: bool = False  # the checkpoint rotates a head's two halves, not neighbouring pairs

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


class Block:
    """Its output matmuls add straight into the residual stream, which leaves no room for their biases.

    The stream therefore lacks the sum of those biases so far, and each norm adds that offset as it reads.
    """

    def __init__(self, weights: Weights, names: Names, index: int, shape: Shape, offset: torch.Tensor) -> None:
        at, width = f"{names.blocks}.{index}.", shape.width
        self.shape = shape
        self.attention_norm = weights.layer_norm(at + names.attention_norm, width, shape.eps, offset)
        self.qkv = _load_qkv(weights, [at + name for name in names.qkv], shape)
        self.attention_out = weights.take(f"{at}{names.attention_out}.weight", width, width)
        offset = offset + weights.take(f"{at}{names.attention_out}.bias", width)
        self.mlp_norm = weights.layer_norm(at + names.mlp_norm, width, shape.eps, offset)
        self.mlp_in = weights.linear(at + names.mlp_in, width, shape.mlp)
        self.mlp_out = weights.take(f"{at}{names.mlp_out}.weight", width, shape.mlp)
        self.next_offset = offset + weights.take(f"{at}{names.mlp_out}.bias", width)

    def update(self, x: torch.Tensor, ops: Ops, packing: Packing, turns: torch.Tensor | None) -> None:
        qkv = self.qkv(ops.norm(x, self.attention_norm))
        attended = ops.attend(qkv.view(len(x), 3, self.shape.heads, -1), packing, turns)
        x.addmm_(attended, self.attention_out.T)
        del qkv, attended
        normed = ops.norm(x, self.mlp_norm)
        x.addmm_(ops.linear_gelu(normed, self.mlp_in, GELU_FORMS[self.shape.activation]), self.mlp_out.T)


class Transformer:
    def __init__(self, weights: Weights, names: Names, shape: Shape) -> None:
        if shape.activation not in GELU_FORMS:
            raise MmpipeError(
                f"mmpipe cannot run a vision encoder whose activation is {shape.activation}; set encoder.mode: engine."
            )
        self.shape = shape
        self.blocks: list[Block] = []
        offset = torch.zeros(shape.width, dtype=torch.float32, device=weights.device)
        for index in range(shape.layers):
            self.blocks.append(Block(weights, names, index, shape, offset))
            offset = self.blocks[-1].next_offset
        self.final_norm = weights.layer_norm(names.final_norm, shape.width, shape.eps, offset)
        self.ops = choose_ops(shape.heads, shape.head_size, weights.device, weights.dtype)

    def __call__(self, x: torch.Tensor, lengths: Sequence[int], turns: torch.Tensor | None = None) -> torch.Tensor:
        """[tokens, width] through the blocks and the final norm. x is overwritten."""
        whole = Packing(lengths, x.device)
        for tokens, packing in whole.split(CPU_PART_TOKENS) if x.is_cpu else [(slice(None), whole)]:
            part, part_turns = x[tokens], None if turns is None else turns[tokens]
            for block in self.blocks:
                block.update(part, self.ops, packing, part_turns)
        return self.ops.norm(x, self.final_norm)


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
