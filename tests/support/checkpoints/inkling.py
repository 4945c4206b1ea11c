import math

from tests.support.checkpoints.parts import VOCAB_SIZE, Weights, llama_config, write_json, write_tokenizer

SPECIAL = (
    *("endoftext", "message_user", "message_model", "message_system", "message_tool", "end_message"),
    *("content_text", "content_image", "content_audio_input", "audio_end", "content_thinking"),
    *("content_model_end_sampling", "content_invoke_tool_json", "content_tool_error"),
    *("unused_200024", "unused_200053", "unused_200054"),
)
# Stock vLLM has these ids in its code.
REAL_IDS = {200005: "content_image", 200006: "content_model_end_sampling", 200020: "content_audio_input"}
REAL_SIZES = {"vocab_size": 201024, "unpadded_vocab_size": 200058, "sliding_window_size": 512, "rel_extent": 1024}
PROCESSOR = {
    "processor_class": "InklingProcessor",
    "image_processor": {"image_processor_type": "InklingImageProcessor"},
    "feature_extractor": {"feature_extractor_type": "InklingFeatureExtractor"},
}
# The image tower's inputs and outputs follow from its patch size and depth, so they are the real ones.
PATCH_LAYERS = ((75, 128), (512, 320), (5120, 4800))


def write(folder, seed=0, dtype="bfloat16", text=None, vision=None, towers=("image", "audio"), real_ids=False):
    """A dense sliding-window layer, then a global one with experts. Without `towers` it is a text model.

    The vocabulary is small, so config.json names the two embedding tokens. With `real_ids` it has the published
    size and ids, which vLLM's own encoder path needs, and the published windows, which Blackwell's kernel needs.
    """
    names, first = SPECIAL, 0
    if real_ids:
        first, others = 199_999, (name for name in SPECIAL if name not in REAL_IDS.values() and "unused" not in name)
        names = [REAL_IDS.get(token) or next(others, f"unused_{token}") for token in range(first, 200_058)]
    ids = write_tokenizer(folder, [f"<|{name}|>" for name in names], first=first, pad_token="<|endoftext|>")
    text = _text_config(dtype) | (REAL_SIZES if real_ids else {}) | (text or {})
    width, stop = text["hidden_size"], {"eos_token_id": ids["<|content_model_end_sampling|>"]}
    vision = {
        "vision_encoder_type": "hmlp",
        "decoder_dmodel": width,
        "patch_size": 40,
        "temporal_patch_size": 2,
        "n_channels": 3,
        "n_layers": 4,
        "use_vision_norm": True,
    } | (vision or {})
    audio = {
        "audio_mode": "dmel",
        "decoder_dmodel": width,
        "n_mel_bins": 80,
        "mel_vocab_size": 16,
        "bias": False,
        "dmel_min_value": -7.0,
        "dmel_max_value": 2.0,
        "use_audio_norm": True,
    }
    config = {
        "architectures": ["InklingForConditionalGeneration"],
        "model_type": "inkling_mm_model",
        "image_token_id": ids["<|unused_200054|>"],
        "audio_token_id": ids["<|unused_200053|>"],
        "text_config": text,
        "vision_config": vision if "image" in towers else {},
        "audio_config": audio if "audio" in towers else {},
        "mtp_config": {"num_nextn_predict_layers": 1},
    }
    if not towers:
        config = text | {"architectures": ["InklingForCausalLM"], "model_type": "inkling_model"}
    write_json(folder / "config.json", config | stop)
    write_json(folder / "generation_config.json", stop)
    write_json(folder / "processor_config.json", PROCESSOR)

    weights = Weights(seed)
    weights.random("model.llm.embed.weight", text["vocab_size"], width)
    weights.norm("model.llm.embed_norm", width)
    weights.norm("model.llm.norm", width)
    weights.linear("model.llm.unembed", text["vocab_size"], width, gain=2 * text["logits_mup_width_multiplier"])
    for number in range(text["num_hidden_layers"]):
        local, dense = number in text["local_layer_ids"], number < text["dense_mlp_idx"]
        _layer(weights, f"model.llm.layers.{number}", text, local, dense)
    _layer(weights, "model.mtp.layers.0.transformer_block", text, local=False, dense=True)
    weights.linear("model.mtp.layers.0.input_proj", width, 2 * width)
    if "audio" in towers:
        weights.random("model.audio.encoder.weight", 80 * 16, width)
        weights.norm("model.audio.final_norm", width)
    if "image" in towers:
        for number, (inputs, outputs) in enumerate(PATCH_LAYERS):
            weights.linear(f"model.visual.layers.linear_{number}", outputs, inputs)
            weights.norm(f"model.visual.layers.norm_{number}", outputs)
        weights.linear("model.visual.layers.linear_3", width, 9600)
        weights.norm("model.visual.final_norm", width)
    weights.save(folder, dtype, tower=("model.visual.", "model.audio."))


def _text_config(dtype):
    text = llama_config(
        torch_dtype=dtype,
        model_max_length=8192,
        unpadded_vocab_size=VOCAB_SIZE - 8,
        swa_num_attention_heads=4,
        swa_num_key_value_heads=4,
        head_dim=128,  # the only size that vLLM's kernels take
        swa_head_dim=128,
        q_bias=False,
        o_bias=False,
        log_scaling_n_floor=128000,
        log_scaling_alpha=0.1,
        local_layer_ids=[0],
        sliding_window_size=32,
        d_rel=16,
        rel_extent=64,
        use_embed_norm=True,
        use_sconv=True,
        sconv_kernel_size=4,
        dense_mlp_idx=1,
        dense_intermediate_size=256,
        intermediate_size=64,
        moe_intermediate_size=64,  # the publisher leaves this out, and transformers then takes 3072
        n_routed_experts=4,
        n_shared_experts=2,
        num_experts_per_tok=2,
        shared_expert_sink=True,
        route_scale=2.0,
        use_gate_bias=True,
        use_global_scale=True,
        gate_activation="sigmoid",
        norm_after_topk=True,
        logits_mup_width_multiplier=2.0,
        final_logit_softcapping=None,
    )
    del text["max_position_embeddings"]
    return text


def _layer(weights, layer, text, local, dense):
    width, prefix = text["hidden_size"], "swa_" if local else ""
    heads, head = text[f"{prefix}num_attention_heads"], text[f"{prefix}head_dim"]
    shared = text[f"{prefix}num_key_value_heads"] * head
    for name, outputs in {"wq_du": heads * head, "wk_dv": shared, "wv_dv": shared}.items():
        weights.linear(f"{layer}.attn.{name}", outputs, width)
    weights.linear(f"{layer}.attn.wr_du", heads * text["d_rel"], width)
    weights.linear(f"{layer}.attn.wo_ud", width, heads * head)
    extent = text["sliding_window_size" if local else "rel_extent"]
    weights.random(f"{layer}.attn.rel_logits_proj.proj", text["d_rel"], extent, std=0.25)
    for name in ("q_norm", "k_norm"):  # scores are divided by the head size, not by its root
        weights.norm(f"{layer}.attn.{name}", head, centre=3.0)
    for name, size in {"attn.k": shared, "attn.v": shared, "attn": width, "mlp": width}.items():
        weights.linear(f"{layer}.{name}_sconv", size, 1, text["sconv_kernel_size"], gain=0.5)
    weights.norm(f"{layer}.attn_norm", width)
    weights.norm(f"{layer}.mlp_norm", width)
    if dense:
        weights.linear(f"{layer}.mlp.w13_dn", 2 * text["dense_intermediate_size"], width)
        weights.linear(f"{layer}.mlp.w2_md", width, text["dense_intermediate_size"])
        weights.random(f"{layer}.mlp.global_scale", 1, std=0.1, mean=1.0)
        return
    routed, always, inner = text["n_routed_experts"], text["n_shared_experts"], text["intermediate_size"]
    weights.linear(f"{layer}.mlp.gate", routed + always, width)
    weights.random(f"{layer}.mlp.gate.bias", routed, std=0.1)
    weights.random(f"{layer}.mlp.gate.global_scale", 1, std=0.1, mean=1.0)
    for name, count in {"experts.": routed, "shared_experts.shared_": always}.items():
        weights.random(f"{layer}.mlp.{name}w13_weight", count, 2 * inner, width, std=1 / math.sqrt(width))
        weights.random(f"{layer}.mlp.{name}w2_weight", count, width, inner, std=1 / math.sqrt(inner))
