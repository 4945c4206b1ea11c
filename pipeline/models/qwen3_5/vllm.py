"""Qwen3.5 in vLLM, without its tower. The stock classes derive M-RoPE positions from the grid."""

from vllm.model_executor.models import qwen3_5

from pipeline.engines.vllm.handoff import EmbeddingsOnly, takes_embeddings


@takes_embeddings
class Qwen3_5ForConditionalGeneration(EmbeddingsOnly, qwen3_5.Qwen3_5ForConditionalGeneration):
    grid_field = "image_grid_thw"


@takes_embeddings
class Qwen3_5MoeForConditionalGeneration(EmbeddingsOnly, qwen3_5.Qwen3_5MoeForConditionalGeneration):
    grid_field = "image_grid_thw"
