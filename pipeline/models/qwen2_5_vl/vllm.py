"""Qwen2.5-VL in vLLM, without its tower. The stock class derives M-RoPE positions from the grid."""

from vllm.model_executor.models import qwen2_5_vl

from pipeline.engines.vllm.handoff import EmbeddingsOnly, takes_embeddings


@takes_embeddings
class Qwen2_5_VLForConditionalGeneration(EmbeddingsOnly, qwen2_5_vl.Qwen2_5_VLForConditionalGeneration):
    grid_field = "image_grid_thw"
