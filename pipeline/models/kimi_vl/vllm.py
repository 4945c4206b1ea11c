"""Kimi-VL in vLLM, without its tower."""

from vllm.model_executor.models import kimi_vl

from pipeline.engines.vllm.handoff import EmbeddingsOnly, takes_embeddings


@takes_embeddings
class KimiVLForConditionalGeneration(EmbeddingsOnly, kimi_vl.KimiVLForConditionalGeneration):
    pass
