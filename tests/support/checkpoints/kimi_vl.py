import base64
import shutil
from pathlib import Path

from tests.support.checkpoints.parts import VOCAB_SIZE, Weights, llama_config, write_json, write_tokenizer

TEMPLATE = """\
{%- if messages[0].role != 'system' %}<|im_system|>system<|im_middle|>You are a helpful assistant<|im_end|>
{%- endif %}
{%- for turn in messages %}
  {{- '<|im_' + turn.role + '|>' + turn.role + '<|im_middle|>' }}
  {%- for part in ([{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content) %}
    {%- set image = '<|media_start|>image<|media_content|><|media_pad|><|media_end|>' %}
    {{- part.text if part.type == 'text' else image }}
  {%- endfor %}
  {{- '<|im_end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"""
NAMES = ("im_end", "im_user", "im_assistant", "im_system", "im_middle")
NAMES += ("media_start", "media_content", "media_end", "media_pad")
SPECIAL = ["[BOS]", "[EOS]", "[PAD]", *(f"<|{name}|>" for name in NAMES)]
NAMED = {"bos_token": "[BOS]", "eos_token": "[EOS]", "pad_token": "[PAD]"}
REMOTE_CODE = Path(__file__).with_name("kimi_vl_code.py")


def write(folder, seed=0, dtype="bfloat16", text=None, vision=None, tiktoken=False):
    """A dense layer, a layer of experts and a speculative layer, at the published sizes of latents and heads.

    The stock processor is code in the checkpoint. With `tiktoken` the tokenizer is too, as in the real one.
    """
    ids = _write_tiktoken(folder) if tiktoken else write_tokenizer(folder, SPECIAL, **NAMED)
    text = llama_config(
        bos_token_id=ids["[BOS]"],
        eos_token_id=ids["[EOS]"],
        pad_token_id=ids["[PAD]"],
        num_key_value_heads=4,
        q_lora_rank=None,
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        qk_nope_head_dim=128,
        v_head_dim=128,
        first_k_dense_replace=1,
        moe_layer_freq=1,
        moe_intermediate_size=64,
        n_routed_experts=4,
        n_shared_experts=2,
        num_experts_per_tok=2,
        n_group=1,
        topk_group=1,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
        norm_topk_prob=True,
        routed_scaling_factor=1.5,
        num_nextn_predict_layers=1,
        rope_theta=10000.0,
        attention_bias=False,
    ) | (text or {})
    del text["head_dim"]
    vision = {
        "model_type": "moonvit",
        "patch_size": 14,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "init_pos_emb_height": 8,
        "init_pos_emb_width": 8,
        "merge_kernel_size": [2, 2],
    } | (vision or {})
    config = {
        "architectures": ["KimiVLForConditionalGeneration"],
        "model_type": "kimi_vl",
        "media_placeholder_token_id": ids["<|media_pad|>"],
        "tie_word_embeddings": False,
        "torch_dtype": dtype,
        "text_config": text,
        "vision_config": vision,
    }
    processor = {
        "auto_map": {
            "AutoImageProcessor": "remote.TinyImageProcessor",
            "AutoProcessor": "remote.TinyProcessor",
        },
        "in_token_limit": 4096,
        "patch_size": vision["patch_size"],
        "pad_input": True,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"eos_token_id": [ids["[EOS]"]]})
    write_json(folder / "preprocessor_config.json", processor)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    shutil.copy(REMOTE_CODE, folder / "remote.py")

    weights = Weights(seed)
    _tower(weights, vision, text["hidden_size"])
    weights.decoder_ends("language_model.model", "language_model.lm_head", text)
    for number in range(text["num_hidden_layers"] + text["num_nextn_predict_layers"]):
        layer = f"language_model.model.layers.{number}"
        _layer(weights, layer, text, dense=number < text["first_k_dense_replace"])
        if number >= text["num_hidden_layers"]:
            weights.linear(f"{layer}.eh_proj", text["hidden_size"], 2 * text["hidden_size"])
            weights.norm(f"{layer}.enorm", text["hidden_size"])
            weights.norm(f"{layer}.hnorm", text["hidden_size"])
    weights.save(folder, dtype, tower=("vision_tower.", "multi_modal_projector."))


def _write_tiktoken(folder):
    pieces = [bytes([byte]) for byte in range(256)] + [b"ye", b"yes", b"no"]
    lines = [f"{base64.b64encode(piece).decode()} {rank}" for rank, piece in enumerate(pieces)]
    (folder / "tiktoken.model").write_text("\n".join(lines))
    ids = {token: len(pieces) + place for place, token in enumerate(SPECIAL)}
    settings = {
        "auto_map": {"AutoTokenizer": ["remote.TinyTokenizer", None]},
        "tokenizer_class": "TinyTokenizer",
        "added_tokens_decoder": {number: {"content": token, "special": True} for token, number in ids.items()},
        "total_tokens": VOCAB_SIZE,
    }
    write_json(folder / "tokenizer_config.json", settings | NAMED)
    return ids


def _layer(weights, layer, text, dense):
    width, heads, latent = text["hidden_size"], text["num_attention_heads"], text["kv_lora_rank"]
    plain, rotary, value = text["qk_nope_head_dim"], text["qk_rope_head_dim"], text["v_head_dim"]
    weights.layer_norms(layer, text)
    weights.linear(f"{layer}.self_attn.q_proj", heads * (plain + rotary), width, gain=2.0)
    weights.linear(f"{layer}.self_attn.kv_a_proj_with_mqa", latent + rotary, width)
    weights.norm(f"{layer}.self_attn.kv_a_layernorm", latent)
    weights.linear(f"{layer}.self_attn.kv_b_proj", heads * (plain + value), latent)
    weights.linear(f"{layer}.self_attn.o_proj", width, heads * value)
    if dense:
        weights.gated_mlp(f"{layer}.mlp", width, text["intermediate_size"])
        return
    count, inner = text["n_routed_experts"], text["moe_intermediate_size"]
    weights.linear(f"{layer}.mlp.gate", count, width)
    weights.random(f"{layer}.mlp.gate.e_score_correction_bias", count, std=0.1)
    weights.experts(f"{layer}.mlp.experts", count, width, inner)
    weights.gated_mlp(f"{layer}.mlp.shared_experts", width, inner * text["n_shared_experts"])


def _tower(weights, vision, output):
    width, patch = vision["hidden_size"], vision["patch_size"]
    table = vision["init_pos_emb_height"], vision["init_pos_emb_width"], width
    weights.linear("vision_tower.patch_embed.proj", width, 3, patch, patch, bias=True)
    weights.random("vision_tower.patch_embed.pos_emb.weight", *table, std=0.3)
    parts = ("norm0", "norm1", "wqkv", "wo", "mlp.fc0", "mlp.fc1")
    weights.fused_layers("vision_tower.encoder.blocks", vision["num_hidden_layers"], vision, parts)
    weights.norm("vision_tower.encoder.final_layernorm", width, bias=True)
    weights.norm("multi_modal_projector.pre_norm", width, bias=True)
    weights.linear("multi_modal_projector.linear_1", 4 * width, 4 * width, bias=True)
    weights.linear("multi_modal_projector.linear_2", output, 4 * width, bias=True, gain=1.5)
