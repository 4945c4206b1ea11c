"""Qwen3-VL in vLLM, without its tower. The stock classes derive M-RoPE positions from the grid."""

from typing import Any

import torch
from vllm.model_executor.models import qwen3_vl, qwen3_vl_moe

from pipeline.engines.vllm.handoff import EmbeddingsOnly, takes_embeddings


class WithTaps(EmbeddingsOnly):
    """The stock classes turn DeepStack off when they have no tower, so it is turned on again here."""

    grid_field = "image_grid_thw"
    visual_dim: int

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        taps = vllm_config.model_config.hf_config.vision_config.deepstack_visual_indexes
        tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self.use_deepstack, self.deepstack_num_level = bool(taps), len(taps)
        self.multiscale_dim = self.visual_dim * len(taps)
        self.deepstack_input_embeds = [torch.zeros(tokens, self.visual_dim) for _ in taps]


@takes_embeddings
class Qwen3VLForConditionalGeneration(WithTaps, qwen3_vl.Qwen3VLForConditionalGeneration):
    pass


@takes_embeddings
class Qwen3VLMoeForConditionalGeneration(WithTaps, qwen3_vl_moe.Qwen3VLMoeForConditionalGeneration):
    pass
