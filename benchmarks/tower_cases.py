"""Towers at their real sizes with random weights, and the media that they are timed on."""

import importlib
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.stock_towers import STOCK, Stock
from pipeline.models.towers.base import Tower
from pipeline.records import Prepared


@dataclass(frozen=True)
class Case:
    family: str
    config: dict  # as in config.json
    target: float | None = None  # share of the matmul rate
    kind: str = "image"

    def stock(self, device: torch.device) -> Stock:
        """The same float32 weights on every call."""
        torch.manual_seed(0)
        with device:
            stock = STOCK[self.family](self.config).eval()
        stock.randomise()
        return stock

    def items(self, count: int, seed: int, sides: tuple[int, int] = (256, 768)) -> list[Prepared]:
        """Single tiles, or images with sides in the range, or clips of 2 to 30 seconds."""
        random = np.random.default_rng(seed)
        return [self.item(random, *random.integers(*sides, 2, endpoint=True).tolist()) for _ in range(count)]

    def item(self, random: np.random.Generator, height: int, width: int) -> Prepared:
        def pixels(*shape: int) -> np.ndarray:
            return random.integers(0, 256, (*shape, 3), dtype=np.uint8)

        vision = self.config["vision_config"]
        patch = vision["patch_size"]
        if self.kind == "audio":
            audio, frames = self.config["audio_config"], int(random.integers(40, 600))
            levels = random.integers(0, audio["mel_vocab_size"], (frames, audio["n_mel_bins"]), dtype=np.uint8)
            return Prepared("audio", levels, (frames,), frames)
        if self.family == "inkling":
            rows, columns = -(-2 * height // patch), 2 * width // patch + 1
            return Prepared("image", pixels(height, width), (rows, columns), rows * columns, (2 * height, 2 * width))
        if tile := vision.get("image_size"):
            rows = (tile // patch // self.config.get("scale_factor", 2)) ** 2
            return Prepared("image", pixels(1, tile, tile), (1, 1), rows)
        rows, columns = 2 * round(height / patch / 2), 2 * round(width / patch / 2)
        grid = (1, rows, columns) if self.family.startswith("qwen") else (rows, columns)
        return Prepared("image", pixels(rows * patch, columns * patch), grid, rows * columns // 4)


class RandomFamily:
    """As much of a family as a tower reads, over a stock tower's weights instead of files."""

    kinds = ("image", "audio")

    def __init__(self, name: str, stock: Stock) -> None:
        self.name = name
        self.weights = stock.export()
        self.config = SimpleNamespace(name=f"random {name}")
        self.checkpoint = SimpleNamespace(config=stock.config, tensors=lambda prefixes: self.weights)
        self.hidden_size, self.image_mean, self.image_std = stock.hidden_size, stock.mean, stock.std

    def load_tower(self, device: torch.device, dtype: torch.dtype) -> Tower:
        return importlib.import_module(f"pipeline.models.{self.name}.tower").load(self, device, dtype)


def config(hidden: int, vision: dict, **more: object) -> dict:
    return {"text_config": {"hidden_size": hidden}, "vision_config": vision, **more}


def vit(layers: int, width: int, heads: int, mlp: int, patch: int, **more: object) -> dict:
    sizes = {"hidden_size": width, "intermediate_size": mlp, "patch_size": patch}
    return {"num_hidden_layers": layers, "num_attention_heads": heads, **sizes, **more}


def qwen(hidden: int, layers: int, width: int, heads: int, mlp: int, **more: object) -> dict:
    sizes = {"hidden_size": width, "intermediate_size": mlp, "patch_size": 16, "out_hidden_size": hidden}
    return config(hidden, {"depth": layers, "num_heads": heads, **sizes, **more})


def inkling(hidden: int, patch: int = 40, layers: int = 4) -> dict:
    vision = {"patch_size": patch, "temporal_patch_size": 2, "n_layers": layers}
    return config(hidden, vision, audio_config={"n_mel_bins": 80, "mel_vocab_size": 16})


CASES = {
    "qwen3_5-small": Case("qwen3_5", qwen(1024, 12, 768, 12, 3072), 0.48),
    "qwen3_5-large": Case("qwen3_5", qwen(4096, 27, 1152, 16, 4304), 0.60),
    "qwen3_vl-4b": Case("qwen3_vl", qwen(2560, 24, 1024, 16, 4096, deepstack_visual_indexes=[5, 11, 17]), 0.65),
    "qwen3_vl-8b": Case("qwen3_vl", qwen(4096, 27, 1152, 16, 4304, deepstack_visual_indexes=[8, 16, 24]), 0.65),
    "qwen2_5_vl": Case("qwen2_5_vl", qwen(3584, 32, 1280, 16, 3420, patch_size=14), 0.65),
    "kimi_vl": Case("kimi_vl", config(2048, vit(27, 1152, 16, 4304, 14)), 0.60),
    "smolvlm": Case("smolvlm", config(576, vit(12, 768, 12, 3072, 16, image_size=512), scale_factor=4), 0.60),
    "llama4": Case("llama4", config(5120, vit(34, 1408, 16, 5632, 14, image_size=336, vision_output_dim=4096)), 0.72),
    "inkling-image": Case("inkling", inkling(6144)),
    "inkling-audio": Case("inkling", inkling(6144), kind="audio"),
}
