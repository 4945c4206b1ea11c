"""Qwen3.5 in vLLM, without its tower. The stock classes derive M-RoPE positions from the grid."""

from typing import Any

import torch
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.models import qwen3_5

from pipeline.engines.vllm.handoff import EmbeddingsOnly, takes_embeddings


@GemmaRMSNorm.register_oot
class FusedNorm(GemmaRMSNorm):
    def forward_cuda(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        if not x.is_cuda or torch.compiler.is_compiling():
            return self.forward_native(x, residual)
        from pipeline.models.qwen3_5.norm import add_norm

        return add_norm(x, residual, self.weight, self.variance_epsilon)


@takes_embeddings
class Qwen3_5ForConditionalGeneration(EmbeddingsOnly, qwen3_5.Qwen3_5ForConditionalGeneration):
    grid_field = "image_grid_thw"


@takes_embeddings
class Qwen3_5MoeForConditionalGeneration(EmbeddingsOnly, qwen3_5.Qwen3_5MoeForConditionalGeneration):
    grid_field = "image_grid_thw"
