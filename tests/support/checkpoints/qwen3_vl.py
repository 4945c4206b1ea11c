from tests.support.checkpoints.parts import PATTERN, Weights, llama_config, write_json, write_tokenizer
from tests.support.checkpoints.qwen3_5 import SPECIAL, merger, tower

# What the published templates write when there are no tools. Qwen2.5-VL's adds a system turn where there is none.
TEMPLATE = """\
{%- for turn in messages %}
  {{- '<|im_start|>' + turn.role + '\\n' }}
  {%- for part in ([{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content) %}
    {{- part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}
  {%- endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def write_text_files(folder, template, added=()):
    """The tokenizer, template and generation config. Returns the ids for the text's config and for the model's."""
    special = [f"<|{name}|>" for name in SPECIAL]
    named = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    ids = write_tokenizer(folder, special, added, pattern=PATTERN, nfc=True, **named)
    end, pad = ids["<|im_end|>"], ids["<|endoftext|>"]
    write_json(folder / "chat_template.json", {"chat_template": template})
    write_json(folder / "generation_config.json", {"eos_token_id": [end, pad], "pad_token_id": pad, "do_sample": True})
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    media = {f"{key}_token_id": ids[f"<|{name}|>"] for key, name in names.items()}
    return {"bos_token_id": pad, "eos_token_id": end}, media


def write(folder, seed=0, dtype="bfloat16", text=None, vision=None, moe=False):
    """Three of the tower's four blocks are tapped, and feed three of the four text layers."""
    text_ids, media_ids = write_text_files(folder, TEMPLATE, added=["<think>", "</think>"])
    model_type = "qwen3_vl_moe" if moe else "qwen3_vl"
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True}
    text = llama_config(
        model_type=f"{model_type}_text",
        dtype=dtype,
        num_hidden_layers=4,
        attention_bias=False,
        rope_theta=100.0,  # low, so that every axis turns visibly within a short prompt
        rope_scaling={"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True},
        **text_ids,
        **experts | {"decoder_sparse_step": 1, "mlp_only_layers": []} if moe else {},
    ) | (text or {})
    vision = {
        "model_type": model_type,
        "depth": 4,
        "deepstack_visual_indexes": [0, 1, 2],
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
    } | (vision or {})
    config = {
        "architectures": [f"Qwen3VL{'Moe' if moe else ''}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
        "vision_config": vision,
    }
    processor = {
        "size": {"longest_edge": 16_777_216, "shortest_edge": 65_536},
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "processor_class": "Qwen3VLProcessor",
    }
    write_json(folder / "config.json", config | media_ids)
    write_json(folder / "preprocessor_config.json", processor | {"image_processor_type": "Qwen2VLImageProcessorFast"})
    write_json(folder / "video_preprocessor_config.json", processor | {"video_processor_type": "Qwen3VLVideoProcessor"})

    weights, model, tied = Weights(seed), "model.language_model", text["tie_word_embeddings"]
    tower(weights, vision)
    for number in range(len(vision["deepstack_visual_indexes"])):
        merger(weights, f"model.visual.deepstack_merger_list.{number}", vision, 4 * vision["hidden_size"])
    weights.decoder_ends(model, None if tied else "lm_head", text)
    if tied:
        weights[f"{model}.embed_tokens.weight"] *= 2 / text["hidden_size"] ** 0.5
    for number in range(text["num_hidden_layers"]):
        _layer(weights, f"{model}.layers.{number}", text)
    weights.save(folder, dtype, tower="model.visual.")


def _layer(weights, layer, text):
    width = text["hidden_size"]
    weights.layer_norms(layer, text)
    weights.attention(f"{layer}.self_attn", text)
    for name in ("q_norm", "k_norm"):
        weights.norm(f"{layer}.self_attn.{name}", text["head_dim"], centre=1.4)
    if "num_experts" not in text:
        weights.gated_mlp(f"{layer}.mlp", width, text["intermediate_size"])
        return
    weights.linear(f"{layer}.mlp.gate", text["num_experts"], width)
    weights.experts(f"{layer}.mlp.experts", text["num_experts"], width, text["moe_intermediate_size"], fused=True)
    for name in ("gate_up_proj", "down_proj"):  # published as [experts, inputs, outputs]
        weights[f"{layer}.mlp.experts.{name}"] = weights[f"{layer}.mlp.experts.{name}"].mT
