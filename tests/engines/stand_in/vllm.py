from transformers import LlamaConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.llama import LlamaModel

from pipeline.models.inkling import vllm as plugin
from tests.support.checkpoints.parts import llama_config


class InklingForConditionalGeneration(plugin.InklingForConditionalGeneration):
    """Only the backbone is replaced: the constructor, loader and merging are the plugin's and vLLM's."""

    def _build(self, vllm_config, text_config, prefix):
        self.config = text_config
        llama = vllm_config.with_hf_config(LlamaConfig(**llama_config()), ["LlamaForCausalLM"])
        self.model = LlamaModel(vllm_config=llama, prefix="model")
        self.lm_head = ParallelLMHead(text_config.vocab_size, text_config.hidden_size, prefix="lm_head")
        self.logits_processor = LogitsProcessor(text_config.vocab_size)
        self.make_empty_intermediate_tensors = self.model.make_empty_intermediate_tensors
