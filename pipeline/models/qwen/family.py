"""What Qwen's families share: an image keeps its shape, within bounds on its area."""

import math
from typing import Any

import numpy as np

from pipeline.config.model import ModelConfig
from pipeline.errors import ConfigError
from pipeline.media.frame_pairs import FramePair
from pipeline.models import pixels
from pipeline.models.base import DEFAULT_MAX_PIXELS, Family
from pipeline.models.checkpoint import Checkpoint
from pipeline.records import Layout, MediaInfo, Prepared

_MOST_ELONGATED = 200  # the stock processor refuses a greater ratio of sides


class Qwen(Family):
    """`Prepared.data` is [height, width, 3]. The grid is (1, rows, columns) in patches, before merging."""

    size_settings = ("min_pixels", "max_pixels")

    # For a checkpoint that leaves them out.
    image_mean = (0.48145466, 0.4578275, 0.40821073)
    image_std = (0.26862954, 0.26130258, 0.27577711)
    stock_pixels = 56 * 56, 28 * 28 * 1280
    patch_size = 16

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        super().__init__(checkpoint, config)
        settings, vision = self.processor_settings(), checkpoint.config["vision_config"]
        self.image_mean = tuple(settings.get("image_mean", self.image_mean))
        self.image_std = tuple(settings.get("image_std", self.image_std))
        self.resample = pixels.resampling(settings.get("resample", 3))
        self.patch_size = vision.get("patch_size", self.patch_size)
        self.merge_size: int = vision.get("spatial_merge_size", 2)
        self.media_tokens = {"image": checkpoint.config.get("image_token_id") or self.marker("<|image_pad|>")}

        size = settings.get("size", {})
        stock_min = settings.get("min_pixels", size.get("shortest_edge", self.stock_pixels[0]))
        stock_max = settings.get("max_pixels", size.get("longest_edge", self.stock_pixels[1]))
        usual_max = stock_max if self.was_generic else min(stock_max, DEFAULT_MAX_PIXELS)
        self.max_pixels: int = config.max_pixels or max(usual_max, config.min_pixels or 0)
        self.min_pixels: int = config.min_pixels or min(stock_min, self.max_pixels)
        # At these sizes the keys and the processor's arguments are those of a generic model.
        self._as_generic = self.was_generic and (self.min_pixels, self.max_pixels) == (stock_min, stock_max)
        if self.max_pixels < (least := (self.patch_size * self.merge_size) ** 2):
            raise ConfigError(f"model.max_pixels must be at least {least}, which is one token of {config.name}.")

    @property
    def preprocessing(self) -> dict[str, Any]:
        return {} if self._as_generic else {"min_pixels": self.min_pixels, "max_pixels": self.max_pixels}

    @property
    def processor_kwargs(self) -> dict[str, Any]:
        return {} if self._as_generic else {"size": {"shortest_edge": self.min_pixels, "longest_edge": self.max_pixels}}

    @property
    def picture_markers(self) -> tuple[int, ...]:
        return self.marker("<|vision_start|>"), self.marker("<|vision_end|>")

    def video_kwargs(self, frames: int) -> dict[str, Any]:
        size = {"shortest_edge": frames * self.min_pixels, "longest_edge": frames * self.max_pixels}
        return {"size": size, "do_sample_frames": False, "cap_pixels_per_frame": False}

    def sharded_sizes(self) -> list[int]:
        names = ("linear_num_key_heads", "linear_num_value_heads", "moe_intermediate_size")
        return super().sharded_sizes() + [self.text_config[name] for name in names if name in self.text_config]

    def layout(self, info: MediaInfo) -> Layout:
        height, width = self._scaled(info.height, info.width)
        rows, columns = height // self.patch_size, width // self.patch_size
        count, grid = rows * columns // self.merge_size**2, (1, rows, columns)
        if not isinstance(info, FramePair):
            return Layout((self.media_tokens["image"],) * count, self.media_tokens["image"], grid)
        # To the language model and its M-RoPE, a pair is an image that follows its time.
        (token,), time = self.placeholder("video"), self.tokenizer.encode_plain(f"<{info.seconds:.1f} seconds>")
        start, end = self.picture_markers
        return Layout((*time, start, *(token,) * count, end), token, grid)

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
