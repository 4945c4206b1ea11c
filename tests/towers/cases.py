"""Tiny towers that keep the real ones' awkward sizes: heads of 72, 80 and 88, and patches of 14."""

from functools import cache

import torch

from benchmarks.tower_cases import Case, RandomFamily, config, inkling, qwen, vit

CPU = torch.device("cpu")
ADAPTER = {"projector_input_dim": 48, "projector_output_dim": 48, "vision_output_dim": 48}
TABLE = {"init_pos_emb_height": 6, "init_pos_emb_width": 6}
TINY = {
    "smolvlm": Case("smolvlm", config(40, vit(2, 64, 2, 96, 16, image_size=128), scale_factor=4)),
    "smolvlm-with-a-margin": Case("smolvlm", config(40, vit(2, 64, 2, 96, 14, image_size=90), scale_factor=3)),
    "qwen3_5": Case("qwen3_5", qwen(40, 2, 144, 2, 104)),
    "qwen3_vl": Case("qwen3_vl", qwen(40, 3, 144, 2, 104, deepstack_visual_indexes=[0, 1])),
    "qwen2_5_vl": Case("qwen2_5_vl", qwen(40, 3, 160, 2, 108, patch_size=14, fullatt_block_indexes=[1])),
    "kimi_vl": Case("kimi_vl", config(40, vit(2, 144, 2, 104, 14, **TABLE))),
    "llama4": Case("llama4", config(40, vit(2, 176, 2, 704, 14, image_size=84, **ADAPTER))),
    "inkling-image": Case("inkling", inkling(40, patch=20, layers=3)),
    "inkling-audio": Case("inkling", inkling(40, patch=20, layers=3), kind="audio"),
}


@cache
def stock_of(name):
    return TINY[name].stock(CPU)


def family_of(name):
    return RandomFamily(TINY[name].family, stock_of(name))


def items_of(name, count=4, seed=0):
    return TINY[name].items(count, seed, sides=(28, 200))


@torch.inference_mode()
def reference(stock, items):
    """Each item alone, so that a leak between the items of a batch shows."""
    return [stock(*stock.inputs([item])) for item in items]


def error(actual, expected):
    actual, expected = torch.as_tensor(actual).float(), torch.as_tensor(expected).float()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())
