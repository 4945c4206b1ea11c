"""The names in vLLM that mmpipe imports, overrides or reads, and that vLLM does not promise to keep.

A test looks for each in every supported build. Before allowing a new release of vLLM, run it against that one.
"""

# By module. `Class.name` is a method, a field, or an attribute that the class sets on its instances.
NAMES = {
    # Starting and calling the engine: launch.py, engine.py, forking.py, lora.py and ../plugin.py.
    "vllm.config": "ParallelConfig.placement_group SchedulerConfig.scheduler_cls SchedulerConfig.async_scheduling",
    "vllm.engine.arg_utils": "EngineArgs AsyncEngineArgs.create_engine_config",
    "vllm.exceptions": "VLLMClientError VLLMValidationError.parameter",
    "vllm.lora.request": "LoRARequest.lora_name LoRARequest.lora_int_id LoRARequest.lora_path",
    "vllm.renderers": "BaseRenderer.render_cmpl BaseRenderer.render_cmpl_async",
    "vllm.sampling_params": """RequestOutputKind.DELTA RequestOutputKind.FINAL_ONLY StructuredOutputsParams.json
        SamplingParams.allowed_token_ids SamplingParams.extra_args SamplingParams.logprob_token_ids
        SamplingParams.skip_clone""",
    "vllm.usage.usage_lib": "UsageContext.LLM_CLASS",
    "vllm.v1.engine.async_llm": """AsyncLLM.from_vllm_config AsyncLLM.generate AsyncLLM.encode AsyncLLM.add_lora
        AsyncLLM.collective_rpc AsyncLLM.errored AsyncLLM.model_config AsyncLLM.renderer AsyncLLM.shutdown""",
    "vllm.v1.engine.core": "logger",
    "vllm.v1.engine.utils": "get_mp_context",
    "vllm.v1.executor": "",
    "vllm.v1.worker.gpu_worker": "Worker.execute_dummy_batch",
    # Taking finished embeddings: handoff.py.
    "vllm.inputs": "mm_input",
    "vllm.multimodal": "MULTIMODAL_REGISTRY.register_processor",
    "vllm.multimodal.cache": """BaseMultiModalProcessorCache.touch_sender_cache_item
        BaseMultiModalProcessorCache.get_and_update_item BaseMultiModalProcessorCache.release_sender_touches""",
    "vllm.multimodal.inputs": """MultiModalBatchedField.keep_on_cpu MultiModalFieldElem MultiModalKwargsItem
        MultiModalKwargsItems PlaceholderRange.is_embed""",
    "vllm.multimodal.parse": """MultiModalDataItems ModalityDataItems.get ModalityDataItems.get_all
        ModalityDataItems.get_count ModalityDataItems.get_passthrough_data ModalityDataItems.get_processor_data""",
    "vllm.multimodal.processing": """BaseDummyInputsBuilder.get_dummy_mm_data BaseDummyInputsBuilder.get_dummy_text
        BaseMultiModalProcessor._get_mm_fields_config BaseMultiModalProcessor._get_mm_hashes
        BaseMultiModalProcessor._get_prompt_updates BaseMultiModalProcessor.apply
        BaseMultiModalProcessor.requires_tokenizer BaseProcessingInfo.get_mm_max_tokens_per_item
        BaseProcessingInfo.get_supported_mm_limits BaseProcessingInfo.parse_mm_data
        ProcessorInputs.cache ProcessorInputs.mm_data_items ProcessorInputs.prompt""",
    "vllm.model_executor.models.interfaces": """SupportsEncoderCudaGraph.supports_encoder_cudagraph
        SupportsMultiModal.embed_multimodal SupportsMultiModal.supports_mm_device_do_normalize""",
    # Caching only shared prefixes: primed.py and ../block_copies.py.
    "vllm.v1.core.kv_cache_coordinator": "KVCacheCoordinator.cache_blocks",
    "vllm.v1.core.kv_cache_manager": "KVCacheManager.coordinator",
    "vllm.v1.core.sched.async_scheduler": "AsyncScheduler",
    "vllm.v1.core.sched.scheduler": """Scheduler._mamba_block_aligned_split Scheduler.kv_cache_manager
        Scheduler.mamba_partial_cache_hit""",
    "vllm.v1.request": "Request.sampling_params",
    "vllm.v1.worker.utils": "copy_kv_cache_blocks_inplace",
    # Each family's vllm.py.
    "vllm.model_executor.layers.layernorm": """GemmaRMSNorm.register_oot GemmaRMSNorm.forward_cuda
        GemmaRMSNorm.forward_native GemmaRMSNorm.variance_epsilon GemmaRMSNorm.weight""",
    "vllm.model_executor.models.idefics3": "Idefics3ForConditionalGeneration.supports_tower_connector_lora",
    "vllm.model_executor.models.kimi_vl": "KimiVLForConditionalGeneration",
    "vllm.model_executor.models.mllama4": "Llama4ForConditionalGeneration",
    "vllm.model_executor.models.qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
    "vllm.model_executor.models.qwen3_5": "Qwen3_5ForConditionalGeneration Qwen3_5MoeForConditionalGeneration",
    "vllm.model_executor.models.qwen3_vl": """Qwen3VLForConditionalGeneration.use_deepstack
        Qwen3VLForConditionalGeneration.deepstack_num_level Qwen3VLForConditionalGeneration.deepstack_input_embeds
        Qwen3VLForConditionalGeneration.visual_dim Qwen3VLForConditionalGeneration.multiscale_dim""",
    "vllm.model_executor.models.qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
    "vllm.model_executor.models.smolvlm": "SmolVLMForConditionalGeneration",
    "vllm.models.inkling": "InklingForConditionalGeneration.visual InklingForConditionalGeneration.audio",
}
