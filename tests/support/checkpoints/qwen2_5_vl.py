from tests.support.checkpoints import qwen3_vl
from tests.support.checkpoints.parts import Weights, llama_config, write_json

TEMPLATE = (
    "{% if messages[0].role != 'system' %}"
    "{{ '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' }}"
    "{% endif %}" + qwen3_vl.TEMPLATE
)


def write(folder, seed=0, dtype="bfloat16", text=None, vision=None, resaved=False):
    """The config is flat, as published. With `resaved`, it and the weights are nested, as in many tuned models."""
    text_ids, media_ids = qwen3_vl.write_text_files(folder, TEMPLATE)
    text = llama_config(
        rope_theta=100.0,  # low, so that every axis turns visibly within a short prompt
        rope_scaling={"type": "mrope", "mrope_section": [4, 6, 6]},
        use_sliding_window=False,
        **text_ids,
    ) | (text or {})
    vision = {
        "depth": 4,
        "fullatt_block_indexes": [1, 3],
        "window_size": 112,
        "hidden_size": 64,
        "intermediate_size": 108,
        "num_heads": 2,
        "hidden_act": "silu",
        "in_chans": 3,
        "patch_size": 14,
        "spatial_patch_size": 14,
        "temporal_patch_size": 2,
        "spatial_merge_size": 2,
        "tokens_per_second": 2,
        "out_hidden_size": text["hidden_size"],
    } | (vision or {})
    stated = {name: value for name, value in text.items() if name != "head_dim"}
    config = {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "model_type": "qwen2_5_vl",
        "torch_dtype": dtype,
        "vision_config": vision,
    }
    processor = {
        "min_pixels": 3136,
        "max_pixels": 12_845_056,
        "patch_size": 14,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen2_5_VLProcessor",
    }
    write_json(folder / "config.json", config | media_ids | ({"text_config": stated} if resaved else stated))
    write_json(folder / "preprocessor_config.json", processor)

    weights = Weights(seed)
    visual, model = ("model.visual", "model.language_model") if resaved else ("visual", "model")
    _tower(weights, visual, vision)
    weights.llama(model, "lm_head", text)
    for name in [name for name in weights if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))]:
        weights.random(name.replace("weight", "bias"), len(weights[name]), std=0.1)
    weights.save(folder, dtype, tower=f"{visual}.")


def _tower(weights, visual, vision):
    width, inner = vision["hidden_size"], vision["intermediate_size"]
    weights.linear(f"{visual}.patch_embed.proj", width, 3, 2, 14, 14)
    shapes = {"attn.qkv": (3 * width, width), "attn.proj": (width, width), "mlp.down_proj": (width, inner)}
    shapes |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, width))
    for number in range(vision["depth"]):
        for name in ("norm1", "norm2"):
            weights.norm(f"{visual}.blocks.{number}.{name}", width)
        for name, shape in shapes.items():
            weights.linear(f"{visual}.blocks.{number}.{name}", *shape, bias=True)
    weights.norm(f"{visual}.merger.ln_q", width)
    weights.linear(f"{visual}.merger.mlp.0", 4 * width, 4 * width, bias=True)
    weights.linear(f"{visual}.merger.mlp.2", vision["out_hidden_size"], 4 * width, bias=True, gain=1.5)
