"""Qwen3.5's language model in transformers, dense or MoE."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch

from pipeline.engines.requests import Placed
from pipeline.engines.transformers.language import LanguageModel

# Transformers swaps these for flash-linear-attention's and causal-conv1d's whenever those are installed.
_FUSED = (
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
)


class Language(LanguageModel):
    towers = ("model.visual",)

    def load(self, **options: Any) -> Any:
        model, report = super().load(**options)
        if self.device.type == "cpu":  # where the fused kernels cannot run
            module = sys.modules[type(model).__module__]
            for name in _FUSED:
                if hasattr(module, name):
                    setattr(module, name, inspect.unwrap(getattr(module, name)))
        return model, report

    def positions(self, length: int, placed: Sequence[Placed]) -> torch.Tensor:
        """M-RoPE: an image's tokens get (frame, row, column), and text resumes after the longest axis."""
        merge = self.model.config.vision_config.spatial_merge_size
        pieces = []
        done = position = 0
        for item in placed:
            text = item.offset - done
            pieces.append(torch.arange(position, position + text).expand(3, -1))
            frames, height, width = item.grid
            axes = (frames, height // merge, width // merge)
            pieces.append(torch.cartesian_prod(*map(torch.arange, axes)).T + position + text)
            done = item.offset + len(item.is_embedded)
            position += text + max(axes)
        pieces.append(torch.arange(position, position + length - done).expand(3, -1))
        return torch.cat(pieces, dim=1)
