"""A tower's weights: each is taken exactly once, at the shape that the config implies."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from pipeline.errors import MmpipeError

if TYPE_CHECKING:
    from pipeline.models.base import Family

UNQUANTISED = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Linear:
    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class LayerNorm:
    weight: torch.Tensor
    bias: torch.Tensor
    eps: float
    offset: torch.Tensor  # float32, added to the input first


class Weights:
    def __init__(self, family: Family, prefixes: tuple[str, ...], device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self._model = family.config.name
        self._left = dict(family.checkpoint.tensors(prefixes))

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        if name not in self._left:
            raise MmpipeError(f"{self._model} lacks the encoder weight {name}.")
        tensor = self._left.pop(name)
        if tensor.dtype not in UNQUANTISED:
            raise MmpipeError(
                f"The encoder weight {name} of {self._model} is quantised ({tensor.dtype}), "
                "which the encoder pool cannot run; set encoder.mode: engine."
            )
        if tensor.shape != shape:
            raise MmpipeError(
                f"The encoder weight {name} of {self._model} has shape {list(tensor.shape)}, "
                f"but the model's config implies {list(shape)}."
            )
        return tensor.to(self.device, dtype or self.dtype)

    def linear(self, name: str, inputs: int, outputs: int, bias: bool = True) -> Linear:
        weight = self.take(f"{name}.weight", outputs, inputs)
        return Linear(weight, self.take(f"{name}.bias", outputs) if bias else None)

    def layer_norm(self, name: str, width: int, eps: float, offset: torch.Tensor | None = None) -> LayerNorm:
        if offset is None:
            offset = torch.zeros(width, dtype=torch.float32, device=self.device)
        return LayerNorm(self.take(f"{name}.weight", width), self.take(f"{name}.bias", width), eps, offset)

    def __enter__(self) -> Weights:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """A weight that nothing took means that the tower we built is not the checkpoint's."""
        if self._left and failure is None:
            first, *others = sorted(self._left)
            more = f" and {len(others)} more" if others else ""
            raise MmpipeError(
                f"{self._model} has the unexpected encoder weight {first}{more}; "
                "set encoder.mode: engine to use the engine's own vision encoder."
            )
