"""Qwen3.5's language model in transformers, dense or MoE."""

import inspect
import sys
from typing import Any

from pipeline.models.qwen import language

# Transformers swaps these for flash-linear-attention's and causal-conv1d's whenever those are installed.
_FUSED = (
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
)


class Language(language.Language):
    def load(self, **options: Any) -> Any:
        model, report = super().load(**options)
        if self.device.type == "cpu":  # where the fused kernels cannot run
            module = sys.modules[type(model).__module__]
            for name in _FUSED:
                if hasattr(module, name):
                    setattr(module, name, inspect.unwrap(getattr(module, name)))
        return model, report
