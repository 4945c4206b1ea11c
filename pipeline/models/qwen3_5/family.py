"""Qwen3.5, dense and MoE: an image keeps its shape, within bounds on its area."""

import math
from typing import Any

import numpy as np

from pipeline.config.model import ModelConfig
from pipeline.errors import ConfigError
from pipeline.models import pixels
from pipeline.models.base import DEFAULT_MAX_PIXELS, Family
from pipeline.models.checkpoint import Checkpoint
from pipeline.records import Layout, MediaInfo, Prepared

_MOST_ELONGATED = 200  # the stock processor refuses a greater ratio of sides


class Qwen35(Family):
    """`Prepared.data` is [height, width, 3]. The grid is (1, rows, columns) in patches, before merging."""

    name = "qwen3_5"
    size_settings = ("min_pixels", "max_pixels")

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        super().__init__(checkpoint, config)
        settings, vision = self.processor_settings(), checkpoint.config["vision_config"]
        self.image_mean = tuple(settings.get("image_mean", (0.5,) * 3))
        self.image_std = tuple(settings.get("image_std", (0.5,) * 3))
        self.resample = pixels.resampling(settings.get("resample", 3))
        self.patch_size: int = vision["patch_size"]
        self.merge_size: int = vision["spatial_merge_size"]
        self.media_tokens = {"image": checkpoint.config["image_token_id"]}
        # vLLM's CPU kernels for linear attention take nothing else.
        self.needs_bfloat16_on_cpu = "linear_attention" in self.text_config.get("layer_types", ["linear_attention"])

        size = settings.get("size", {})
        stock_min = settings.get("min_pixels", size.get("shortest_edge", 256 * 256))
        stock_max = settings.get("max_pixels", size.get("longest_edge", DEFAULT_MAX_PIXELS))
        self.max_pixels: int = config.max_pixels or max(min(stock_max, DEFAULT_MAX_PIXELS), config.min_pixels or 0)
        self.min_pixels: int = config.min_pixels or min(stock_min, self.max_pixels)
        if self.max_pixels < (least := (self.patch_size * self.merge_size) ** 2):
            raise ConfigError(f"model.max_pixels must be at least {least}, which is one token of {config.name}.")

    @property
    def preprocessing(self) -> dict[str, Any]:
        return {"min_pixels": self.min_pixels, "max_pixels": self.max_pixels}

    @property
    def processor_kwargs(self) -> dict[str, Any]:
        return {"size": {"shortest_edge": self.min_pixels, "longest_edge": self.max_pixels}}

    def sharded_sizes(self) -> list[int]:
        names = ("linear_num_key_heads", "linear_num_value_heads", "moe_intermediate_size")
        return super().sharded_sizes() + [self.text_config[name] for name in names if name in self.text_config]

    def layout(self, info: MediaInfo) -> Layout:
        height, width = self._scaled(info.height, info.width)
        rows, columns = height // self.patch_size, width // self.patch_size
        token = self.media_tokens["image"]
        return Layout((token,) * (rows * columns // self.merge_size**2), token, (1, rows, columns))

    def prepare(self, media: np.ndarray, info: MediaInfo) -> Prepared:
        layout = self.layout(info)
        if media.shape[:2] == (info.height, info.width):  # the very pixels that the stock processor would make
            media = self.fit_for_stock(media, info)
        image = pixels.resize(media, *self._scaled(info.height, info.width), self.resample)
        return Prepared("image", image, layout.grid, len(layout.token_ids))

    def input_size(self, info: MediaInfo) -> tuple[int, int]:
        return self._scaled(info.height, info.width)[::-1]

    def fit_for_stock(self, media: np.ndarray, info: MediaInfo) -> np.ndarray:
        return pixels.resize(media, *_thickened(info.height, info.width), self.resample)

    def _scaled(self, height: int, width: int) -> tuple[int, int]:
        sides = _thickened(height, width)
        unit, area = self.patch_size * self.merge_size, math.prod(sides)
        units = [round(side / unit) for side in sides]
        if math.prod(units) * unit**2 > self.max_pixels:
            shrink = math.sqrt(area / self.max_pixels)
            units = [max(math.floor(side / shrink / unit), 1) for side in sides]
        elif math.prod(units) * unit**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / area)
            units = [math.ceil(side * grow / unit) for side in sides]
        return units[0] * unit, units[1] * unit


def _thickened(height: int, width: int) -> tuple[int, int]:
    least = math.ceil(max(height, width) / _MOST_ELONGATED)
    return max(height, least), max(width, least)
