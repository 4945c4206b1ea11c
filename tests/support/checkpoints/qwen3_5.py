import math

from tests.support.checkpoints.parts import PATTERN, Weights, llama_config, write_json, write_tokenizer

TEMPLATE = """\
{%- for turn in messages %}
  {%- if turn.role not in ('system', 'user', 'assistant') %}{{ raise_exception('Unknown role.') }}{% endif %}
  {%- if turn.role == 'system' and not loop.first %}{{ raise_exception('System comes first.') }}{% endif %}
  {%- set body %}
    {%- for part in ([{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content) %}
      {{- part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}
    {%- endfor %}
  {%- endset %}
  {%- set thought = '<think>\\n\\n</think>\\n\\n' if turn.role == 'assistant' and loop.last else '' %}
  {{- '<|im_start|>' + turn.role + '\\n' + thought + body | trim + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\\n<think>\\n' + ('' if enable_thinking | default(BY_DEFAULT) else '\\n</think>\\n\\n') }}
{%- endif %}"""
SPECIAL = ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")


def write(folder, seed=0, dtype="bfloat16", text=None, vision=None, moe=False, experts="fused", thinks=False):
    """Linear and full attention take turns over four layers. `experts` is "fused" or "separate".

    With `thinks` it does so unless told not to, as the published sizes from 4B up do.
    """
    ids = write_tokenizer(
        folder,
        [f"<|{name}|>" for name in SPECIAL],
        added=["<think>", "</think>"],
        pattern=PATTERN,
        nfc=True,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
    )
    model_type = "qwen3_5_moe" if moe else "qwen3_5"
    text = _text_config(model_type, ids, dtype) | (text or {})
    vision = {
        "model_type": model_type,
        "depth": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_heads": 2,
        "hidden_act": "gelu_pytorch_tanh",
        "in_channels": 3,
        "patch_size": 16,
        "temporal_patch_size": 2,
        "spatial_merge_size": 2,
        "num_position_embeddings": 64,
        "out_hidden_size": text["hidden_size"],
        "deepstack_visual_indexes": [],
    } | (vision or {})
    config = {
        "architectures": [f"Qwen3_5{'Moe' if moe else ''}ForConditionalGeneration"],
        "model_type": model_type,
        "image_token_id": ids["<|image_pad|>"],
        "video_token_id": ids["<|video_pad|>"],
        "vision_start_token_id": ids["<|vision_start|>"],
        "vision_end_token_id": ids["<|vision_end|>"],
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
        "vision_config": vision,
    }
    processor = {
        "processor_class": "Qwen3VLProcessor",
        "size": {"shortest_edge": 4096, "longest_edge": 16_777_216},
        "patch_size": vision["patch_size"],
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    write_json(folder / "config.json", config)
    write_json(folder / "preprocessor_config.json", processor | {"image_processor_type": "Qwen2VLImageProcessorFast"})
    write_json(
        folder / "video_preprocessor_config.json",
        processor | {"video_processor_type": "Qwen3VLVideoProcessor"},
    )
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("BY_DEFAULT", str(thinks)))

    weights = Weights(seed)
    tower(weights, vision)
    tied = text["tie_word_embeddings"]
    weights.decoder_ends("model.language_model", None if tied else "lm_head", text, centre=0.0)
    if tied:
        weights["model.language_model.embed_tokens.weight"] *= 2 / math.sqrt(text["hidden_size"])
    for number, kind in enumerate(text["layer_types"]):
        _layer(weights, f"model.language_model.layers.{number}", kind, text, experts)
    _layer(weights, "mtp.layers.0", "full_attention", text, "separate")
    weights.linear("mtp.fc", text["hidden_size"], 2 * text["hidden_size"])
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        weights.norm(f"mtp.{name}", text["hidden_size"], centre=0.0)
    weights.save(folder, dtype, tower="model.visual.")


def _text_config(model_type, ids, dtype):
    text = llama_config(
        model_type=f"{model_type}_text",
        dtype=dtype,
        eos_token_id=ids["<|endoftext|>"],
        head_dim=64,
        num_hidden_layers=4,
        layer_types=["linear_attention", "full_attention"] * 2,
        attn_output_gate=True,
        linear_conv_kernel_dim=4,
        linear_key_head_dim=64,
        linear_value_head_dim=64,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        mamba_ssm_dtype="float32",
        mtp_num_hidden_layers=1,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": 100.0,  # low, so that every axis turns visibly within a short prompt
            "partial_rotary_factor": 0.5,
            "mrope_section": [6, 5, 5],
            "mrope_interleaved": True,
        },
    )
    if model_type.endswith("moe"):
        del text["intermediate_size"]
        text |= {"num_experts": 4, "num_experts_per_tok": 2}
        text |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    return text


def tower(weights, vision):
    width, patch = vision["hidden_size"], vision["patch_size"]
    weights.linear("model.visual.patch_embed.proj", width, 3, 2, patch, patch, bias=True)
    weights.random("model.visual.pos_embed.weight", vision["num_position_embeddings"], width, std=0.3)
    parts = ("norm1", "norm2", "attn.qkv", "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2")
    weights.fused_layers("model.visual.blocks", vision["depth"], vision, parts)
    merger(weights, "model.visual.merger", vision, width)


def merger(weights, name, vision, normed):
    merged = 4 * vision["hidden_size"]
    weights.norm(f"{name}.norm", normed, bias=True)
    weights.linear(f"{name}.linear_fc1", merged, merged, bias=True)
    weights.linear(f"{name}.linear_fc2", vision["out_hidden_size"], merged, bias=True, gain=1.5)


def _layer(weights, layer, kind, text, experts):
    width = text["hidden_size"]
    weights.layer_norms(layer, text, centre=0.0)
    if kind == "linear_attention":
        _linear_attention(weights, f"{layer}.linear_attn", text)
    else:
        weights.attention(f"{layer}.self_attn", text)
        weights.linear(f"{layer}.self_attn.q_proj", 2 * text["num_attention_heads"] * text["head_dim"], width)
        weights.norm(f"{layer}.self_attn.q_norm", text["head_dim"], centre=0.4)
        weights.norm(f"{layer}.self_attn.k_norm", text["head_dim"], centre=0.4)
    if "num_experts" not in text:
        weights.gated_mlp(f"{layer}.mlp", width, text["intermediate_size"])
        return
    count, inner = text["num_experts"], text["moe_intermediate_size"]
    weights.linear(f"{layer}.mlp.gate", count, width)
    weights.linear(f"{layer}.mlp.shared_expert_gate", 1, width)
    weights.gated_mlp(f"{layer}.mlp.shared_expert", width, text["shared_expert_intermediate_size"])
    weights.experts(f"{layer}.mlp.experts", count, width, inner, fused=experts == "fused")


def _linear_attention(weights, name, text):
    width, heads = text["hidden_size"], text["linear_num_value_heads"]
    values = heads * text["linear_value_head_dim"]
    mixed = 2 * text["linear_num_key_heads"] * text["linear_key_head_dim"] + values
    for projection, outputs in {"qkv": mixed, "z": values, "b": heads, "a": heads}.items():
        weights.linear(f"{name}.in_proj_{projection}", outputs, width)
    weights.linear(f"{name}.conv1d", mixed, 1, text["linear_conv_kernel_dim"])
    weights.random(f"{name}.A_log", heads, std=0.5, mean=-3.0)
    weights.random(f"{name}.dt_bias", heads, std=0.3)
    weights.norm(f"{name}.norm", text["linear_value_head_dim"])
    weights.linear(f"{name}.out_proj", width, values)
