"""A published checkpoint's own files, with tiny sizes, a small tokenizer and random weights."""

import json
import re
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints.parts import PATTERN, VOCAB_SIZE, write_json, write_tokenizer

TEXT = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
VISION = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
GEMMA = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}


def write(folder, published):
    shutil.copytree(published, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    folder.chmod(0o700)
    config = json.loads((folder / "config.json").read_text())
    {"gemma3": _gemma3, "gemma4": _gemma4, "glm4v": _glm4v}[config["model_type"]](folder, config)
    write_json(folder / "config.json", config)

    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(folder))
    for weight in model.parameters():
        if weight.ndim > 1:  # near unit size, so that every input moves the logits
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    model.save_pretrained(folder)
    path = folder / "model.safetensors"  # Gemma 3 was published with a level that transformers no longer saves
    stored = {re.sub(r"^vision_tower\.", r"\g<0>vision_model.", name): x.clone() for name, x in load_file(path).items()}
    save_file(stored, path, {"format": "pt"})
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"eos_token_id": config["eos_token_id"]})


def _gemma3(folder, config):
    media = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    special = [*GEMMA.values(), "<start_of_turn>", "<end_of_turn>", *media.values()]
    newlines = ["\n" * count for count in range(1, 5)]
    ids = write_tokenizer(folder, special, newlines, opening="<bos>", extra_special_tokens=media, **GEMMA)
    config |= {f"{name}_index": ids[token] for name, token in media.items()}
    config |= {"eos_token_id": [ids["<eos>"], ids["<end_of_turn>"]], "mm_tokens_per_image": 16}
    config["text_config"] |= TEXT | {"head_dim": 64, "sliding_window_pattern": 2}
    config["vision_config"] |= VISION | {"image_size": 112}
    _update(folder / "preprocessor_config.json", image_seq_length=16, size={"height": 112, "width": 112})
    _update(folder / "processor_config.json", image_seq_length=16)


def _gemma4(folder, config):
    media = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>", "video_token": "<|video|>"}
    media |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    special = [*GEMMA.values(), "<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>", *media.values()]
    ids = write_tokenizer(folder, special, extra_special_tokens=media, **GEMMA)
    config |= {f"{name}_id": ids[token] for name, token in media.items()}
    config |= {"eos_token_id": [ids["<eos>"], ids["<turn|>"]], "eoa_token_index": ids["<audio|>"]}
    config["text_config"] |= TEXT | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "head_dim": 64,
        "global_head_dim": 128,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCAB_SIZE,
    }
    config["vision_config"] |= VISION | {"num_key_value_heads": 2, "head_dim": 32, "global_head_dim": 32}
    config["audio_config"] |= {"hidden_size": 64, "num_hidden_layers": 1, "output_proj_dims": 64}


def _glm4v(folder, config):
    ends = ["<|endoftext|>", "<|user|>", "<|observation|>"]
    media = {}
    for kind in ("image", "video"):
        media |= {kind: f"<|{kind}|>", f"{kind}_start": f"<|begin_of_{kind}|>", f"{kind}_end": f"<|end_of_{kind}|>"}
    special = [*ends, "[gMASK]", "<sop>", "<|system|>", "<|assistant|>", *media.values()]
    ids = write_tokenizer(folder, special, ["<think>", "</think>"], PATTERN, eos_token=ends[0], pad_token=ends[0])
    config |= TEXT | {f"{name}_token_id": ids[token] for name, token in media.items()}
    config |= {"eos_token_id": [ids[end] for end in ends], "pad_token_id": ids[ends[0]]}
    config["rope_scaling"]["mrope_section"] = [4, 6, 6]
    sizes = {"hidden_size": 64, "intermediate_size": 128, "depth": 2, "num_heads": 2}
    config["vision_config"] |= sizes | {"out_hidden_size": TEXT["hidden_size"]}


def _update(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)
