"""SmolVLM and Idefics3 in vLLM, without their towers."""

from vllm.model_executor.models import idefics3, smolvlm

from pipeline.engines.vllm.handoff import EmbeddingsOnly, takes_embeddings


@takes_embeddings
class Idefics3ForConditionalGeneration(EmbeddingsOnly, idefics3.Idefics3ForConditionalGeneration):
    pass


@takes_embeddings
class SmolVLMForConditionalGeneration(EmbeddingsOnly, smolvlm.SmolVLMForConditionalGeneration):
    pass
