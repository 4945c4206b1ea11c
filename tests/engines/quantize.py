"""Rewrites a tiny checkpoint's language model in two quantised formats that vLLM's CPU build runs."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints.parts import write_json

GROUP = 64


def quantize(source, quantized, rounded, modules, pack, settings):
    """Write `quantized`, and `rounded`: plain weights with the very values that the quantised ones hold."""
    weights = {name: value for file in source.glob("*.safetensors") for name, value in load_file(file).items()}
    packed, plain = dict(weights), dict(weights)
    for name in filter(re.compile(rf"{modules}\.weight").fullmatch, weights):
        parts, plain[name] = pack(packed.pop(name).float())
        packed |= {name.removesuffix("weight") + part: value.contiguous() for part, value in parts.items()}
    for folder, tensors in ((quantized, packed), (rounded, plain)):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    write_json(quantized / "config.json", config | {"quantization_config": settings})


def pack_int8(weight):
    scale = weight.abs().amax(1, keepdim=True) / 127
    levels = (weight / scale).round()
    return {"weight": levels.to(torch.int8), "weight_scale": scale}, levels * scale


def int8_settings(ignore):
    common = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": common | {"strategy": "channel", "dynamic": False},
        "input_activations": common | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"group_0": group},
        "ignore": ignore,
    }


def pack_gptq(weight):
    outputs, inputs = weight.shape
    groups = weight.T.reshape(-1, GROUP, outputs)
    scales = (groups.abs().amax(1, keepdim=True) / 7).bfloat16()
    levels = (groups / scales).round().clamp(-8, 7)
    nibbles = (levels.long() + 8).reshape(-1, 8, outputs) << (4 * torch.arange(8))[:, None]
    parts = {
        "qweight": nibbles.sum(1).to(torch.int32),
        "qzeros": torch.full((inputs // GROUP, outputs // 8), 0x77777777, dtype=torch.int32),
        "scales": scales[:, 0],
        "g_idx": torch.arange(inputs, dtype=torch.int32) // GROUP,
    }
    return parts, (levels * scales).reshape(inputs, outputs).T.contiguous()


GPTQ_SETTINGS = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
