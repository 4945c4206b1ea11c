"""Llama 4 in vLLM, without its tower."""

from vllm.model_executor.models import mllama4

from pipeline.engines.vllm.handoff import EmbeddingsOnly, takes_embeddings


@takes_embeddings
class Llama4ForConditionalGeneration(EmbeddingsOnly, mllama4.Llama4ForConditionalGeneration):
    pass
