from tests.support.checkpoints.parts import PATTERN, Weights, llama_config, write_json, write_tokenizer

TEMPLATE = """\
{{- bos_token }}
{%- for turn in messages %}
  {{- '<|header_start|>' + turn.role + '<|header_end|>\\n\\n' }}
  {%- for part in ([{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content) %}
    {{- part.text if part.type == 'text' else '<|image|>' }}
  {%- endfor %}
  {{- '<|eot|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|header_start|>assistant<|header_end|>\\n\\n' }}{% endif %}"""
SPECIAL = (
    *("begin_of_text", "end_of_text", "header_start", "header_end", "eom", "eot", "finetune_right_pad"),
    *("image_start", "image_end", "tile_x_separator", "tile_y_separator", "image", "patch"),
)


def write(folder, seed=0, dtype="bfloat16", text=None, vision=None, experts="fused"):
    """Tiles of 56 pixels and 4 rows. The second layer has experts and no rotary positions.

    `experts` is "fused" as in the bf16 release, or "separate" as in the FP8 one, with the same values.
    """
    ids = write_tokenizer(
        folder,
        [f"<|{name}|>" for name in SPECIAL],
        pattern=PATTERN,
        opening="<|begin_of_text|>",
        bos_token="<|begin_of_text|>",
        eos_token="<|eot|>",
        pad_token="<|finetune_right_pad|>",
    )
    stops = [ids["<|end_of_text|>"], ids["<|eom|>"], ids["<|eot|>"]]
    text = llama_config(
        model_type="llama4_text",
        bos_token_id=ids["<|begin_of_text|>"],
        eos_token_id=stops,
        pad_token_id=ids["<|finetune_right_pad|>"],
        intermediate_size=64,
        intermediate_size_mlp=256,
        num_local_experts=4,
        num_experts_per_tok=1,
        interleave_moe_layer_step=2,
        no_rope_layers=[1, 0],
        attention_chunk_size=1024,
        use_qk_norm=True,
        rope_theta=10000.0,
    ) | (text or {})
    vision = {
        "model_type": "llama4_vision_model",
        "hidden_size": 64,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 56,
        "patch_size": 14,
        "num_channels": 3,
        "pixel_shuffle_ratio": 0.5,
        "projector_input_dim": 96,
        "projector_output_dim": 96,
        "vision_output_dim": 96,
        "multi_modal_projector_bias": False,
        "norm_eps": 1e-5,
        "rope_theta": 10000,
    } | (vision or {})
    config = {
        "architectures": ["Llama4ForConditionalGeneration"],
        "model_type": "llama4",
        "boi_token_index": ids["<|image_start|>"],
        "eoi_token_index": ids["<|image_end|>"],
        "image_token_index": ids["<|patch|>"],
        "torch_dtype": dtype,
        "text_config": text,
        "vision_config": vision,
    }
    image_processor = {
        "image_processor_type": "Llama4ImageProcessorFast",
        "processor_class": "Llama4Processor",
        "size": {"height": vision["image_size"], "width": vision["image_size"]},
        "max_patches": 16,
        "resize_to_max_canvas": False,
        "resample": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"eos_token_id": stops})
    write_json(folder / "preprocessor_config.json", image_processor)
    write_json(
        folder / "processor_config.json",
        {"processor_class": "Llama4Processor", "patch_size": vision["patch_size"]},
    )
    (folder / "chat_template.jinja").write_text(TEMPLATE)

    weights = Weights(seed)
    _tower(weights, vision)
    weights.linear("multi_modal_projector.linear_1", text["hidden_size"], vision["vision_output_dim"], gain=2.0)
    weights.decoder_ends("language_model.model", "language_model.lm_head", text)
    for number in range(text["num_hidden_layers"]):
        layer = f"language_model.model.layers.{number}"
        weights.layer_norms(layer, text)
        weights.attention(f"{layer}.self_attn", text)
        if (number + 1) % text["interleave_moe_layer_step"]:
            weights.gated_mlp(f"{layer}.feed_forward", text["hidden_size"], text["intermediate_size_mlp"])
        else:
            _mixture(weights, f"{layer}.feed_forward", text, experts == "fused")
    weights.save(folder, dtype, tower=("vision_model.", "multi_modal_projector."))


def _mixture(weights, name, text, fused):
    count, width, inner = text["num_local_experts"], text["hidden_size"], text["intermediate_size"]
    weights.linear(f"{name}.router", count, width)
    weights.gated_mlp(f"{name}.shared_expert", width, inner)
    weights.experts(f"{name}.experts", count, width, inner, fused)
    if fused:
        for stacked in (f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj"):
            weights[stacked] = weights[stacked].mT


def _tower(weights, vision):
    width, inner, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    positions = (vision["image_size"] // patch) ** 2 + 1
    weights.linear("vision_model.patch_embedding.linear", width, 3 * patch**2)
    weights.random("vision_model.class_embedding", width, std=0.3)
    weights.random("vision_model.positional_embedding_vlm", positions, width, std=0.3)
    weights.norm("vision_model.layernorm_pre", width, bias=True)
    weights.norm("vision_model.layernorm_post", width, bias=True)
    for number in range(vision["num_hidden_layers"]):
        layer = f"vision_model.model.layers.{number}"
        for projection in "qkvo":
            weights.linear(f"{layer}.self_attn.{projection}_proj", width, width, bias=True)
        weights.linear(f"{layer}.mlp.fc1", inner, width, bias=True)
        weights.linear(f"{layer}.mlp.fc2", width, inner, bias=True)
        weights.norm(f"{layer}.input_layernorm", width, bias=True)
        weights.norm(f"{layer}.post_attention_layernorm", width, bias=True)
    middle = vision["projector_input_dim"]
    weights.linear("vision_model.vision_adapter.mlp.fc1", middle, inner)
    weights.linear("vision_model.vision_adapter.mlp.fc2", vision["projector_output_dim"], middle, gain=1.5)
