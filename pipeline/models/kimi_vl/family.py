"""Kimi-VL: an image keeps its own resolution up to a number of patches, and is padded with black."""

import math
from typing import Any

import numpy as np
from PIL import Image

from pipeline.config.model import ModelConfig
from pipeline.errors import ConfigError
from pipeline.models import pixels
from pipeline.models.base import DEFAULT_MAX_PIXELS, Family
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.thought import Thought
from pipeline.records import Layout, MediaInfo, Prepared

_MOST_PATCHES_A_SIDE = 511  # the reach of the tower's rotary table


class KimiVL(Family):
    """`Prepared.data` is [height, width, 3], padded. The grid is (rows, columns) in unmerged patches."""

    name = "kimi_vl"
    size_settings = ("max_pixels",)
    takes_lora = False
    thought = Thought(tags=("◁think▷", "◁/think▷"))

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        super().__init__(checkpoint, config)
        settings, vision = self.processor_settings(), checkpoint.config["vision_config"]
        if settings.get("pad_input") is False:
            raise ConfigError(f"{config.name} crops its images (pad_input is false), and mmpipe only pads them.")
        self.image_mean = tuple(settings.get("image_mean", (0.5,) * 3))
        self.image_std = tuple(settings.get("image_std", (0.5,) * 3))
        self.patch_size: int = vision.get("patch_size", 14)
        self.merge_shape: tuple[int, ...] = tuple(vision.get("merge_kernel_size", (2, 2)))
        self.media_tokens = {"image": checkpoint.config["media_placeholder_token_id"]}

        self.stock_patches: int = settings.get("in_token_limit", 4096)
        area = self.patch_size**2
        least, most = math.prod(self.merge_shape) * area, self.stock_patches * area
        if config.max_pixels is not None and not least <= config.max_pixels <= most:
            raise ConfigError(f"model.max_pixels must be from {least} to {most} for {config.name}.")
        self.max_patches = (config.max_pixels or min(most, DEFAULT_MAX_PIXELS)) // area

    @property
    def preprocessing(self) -> dict[str, Any]:
        return {"max_patches": self.max_patches}

    def key_value_heads(self) -> list[int]:
        return []  # every rank holds the whole latent cache

    def layout(self, info: MediaInfo) -> Layout:
        sides = self._scaled(info.height, info.width)
        merged = [math.ceil(side / (self.patch_size * n)) for side, n in zip(sides, self.merge_shape, strict=True)]
        grid = tuple(count * n for count, n in zip(merged, self.merge_shape, strict=True))
        token = self.media_tokens["image"]
        return Layout((token,) * math.prod(merged), token, grid)

    def prepare(self, media: np.ndarray, info: MediaInfo) -> Prepared:
        layout = self.layout(info)
        height, width = (count * self.patch_size for count in layout.grid)
        image = pixels.pad(self._resize(media, info), height, width)
        return Prepared("image", image, layout.grid, len(layout.token_ids))

    def input_size(self, info: MediaInfo) -> tuple[int, int]:
        return self._scaled(info.height, info.width)[::-1]

    def fit_for_stock(self, media: np.ndarray, info: MediaInfo) -> np.ndarray:
        stock = self._within(info.height, info.width, self.stock_patches)
        return media if stock == self._scaled(info.height, info.width) else self._resize(media, info)

    def _resize(self, media: np.ndarray, info: MediaInfo) -> np.ndarray:
        return pixels.resize(media, *self._scaled(info.height, info.width), Image.Resampling.BICUBIC)

    def _scaled(self, height: int, width: int) -> tuple[int, int]:
        height, width = self._within(height, width, self.max_patches)
        merge = max(self.merge_shape)
        longest = _MOST_PATCHES_A_SIDE // merge * merge * self.patch_size
        if (long := max(height, width)) > longest:
            height, width = height * longest // long, width * longest // long
        return max(height, 1), max(width, 1)

    def _within(self, height: int, width: int, max_patches: int) -> tuple[int, int]:
        patches = (height // self.patch_size) * (width // self.patch_size)
        scale = math.sqrt(max_patches / patches) if patches > max_patches else 1
        return int(height * scale), int(width * scale)
