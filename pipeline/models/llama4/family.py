"""Llama 4: an image is set on the smallest canvas of tiles that holds it, and an overview follows them."""

import math
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from pipeline.config.model import ModelConfig
from pipeline.models import pixels
from pipeline.models.base import Family
from pipeline.models.checkpoint import Checkpoint
from pipeline.records import Layout, MediaInfo, Prepared


class Llama4(Family):
    """`Prepared.data` is [tiles, side, side, 3]. The grid is (rows, columns), without the overview."""

    name = "llama4"
    size_settings = ("max_tiles",)

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        super().__init__(checkpoint, config)
        settings, vision = self.processor_settings(), checkpoint.config["vision_config"]
        self.image_mean = tuple(settings.get("image_mean", (0.5,) * 3))
        self.image_std = tuple(settings.get("image_std", (0.5,) * 3))
        self.resample = pixels.resampling(settings.get("resample", 2))
        self.tile_size: int = vision["image_size"]
        self.tile_tokens = round(self.tile_size // vision["patch_size"] * vision["pixel_shuffle_ratio"]) ** 2
        self.max_tiles: int = config.max_tiles or settings.get("max_patches", 16)
        self.fill_canvas: bool = settings.get("resize_to_max_canvas", False)
        self.media_tokens = {"image": self.marker("<|image|>")}
        self._layouts: dict[tuple[int, int], Layout] = {}

    @property
    def preprocessing(self) -> dict[str, Any]:
        return {"max_tiles": self.max_tiles}

    @property
    def processor_kwargs(self) -> dict[str, Any]:
        return {"max_patches": self.max_tiles} if self.config.max_tiles else {}

    def vllm_arguments(self, device: Literal["cpu", "gpu"]) -> dict[str, Any]:
        # vLLM would decide this by the context length, which we fit to each job's prompts.
        tuned = bool(self.text_config.get("attn_temperature_tuning", True))
        return {"override_generation_config": {"attn_temperature_tuning": tuned}}

    def layout(self, info: MediaInfo) -> Layout:
        grid = rows, columns = _canvas(info.height, info.width, self.tile_size, self.max_tiles, self.fill_canvas)
        if grid not in self._layouts:
            run = "<|patch|>" * self.tile_tokens
            line = "<|tile_x_separator|>".join([run] * columns) + "<|tile_y_separator|>"
            text = f"<|image_start|>{line * rows if rows * columns > 1 else ''}<|image|>{run}<|image_end|>"
            self._layouts[grid] = Layout(tuple(self.tokenizer.encode(text)), self.marker("<|patch|>"), grid)
        return self._layouts[grid]

    def prepare(self, media: np.ndarray, info: MediaInfo) -> Prepared:
        side = self.tile_size
        grid = rows, columns = _canvas(info.height, info.width, side, self.max_tiles, self.fill_canvas)
        width, height = self.input_size(info)
        image = pixels.resize(media, height, width, self.resample)
        canvas = pixels.pad(image, rows * side, columns * side)
        if rows * columns == 1:
            tiles = canvas[None]
        else:
            tiles = pixels.tile(canvas, pixels.resize(media, side, side, self.resample))
        return Prepared("image", tiles, grid, len(tiles) * self.tile_tokens)

    def input_size(self, info: MediaInfo) -> tuple[int, int]:
        side = self.tile_size
        rows, columns = _canvas(info.height, info.width, side, self.max_tiles, self.fill_canvas)
        box = rows * side, columns * side
        if not self.fill_canvas:  # only an image smaller than one tile grows
            box = min(max(info.height, side), box[0]), min(max(info.width, side), box[1])
        return _fitted(info.height, info.width, box)[::-1]


@lru_cache(maxsize=4096)
def _canvas(height: int, width: int, side: int, max_tiles: int, fill: bool) -> tuple[int, int]:
    """The grid that enlarges the image least, or failing that shrinks it least. Fewer tiles break a tie."""
    scales = {
        (rows, columns): min(rows * side / height, columns * side / width)
        for rows in range(1, max_tiles + 1)
        for columns in range(1, max_tiles // rows + 1)
    }
    roomy = [scale for scale in scales.values() if scale >= 1]
    best = min(roomy) if roomy and not fill else max(scales.values())
    return min((grid for grid, scale in scales.items() if scale == best), key=math.prod)


def _fitted(height: int, width: int, box: tuple[int, int]) -> tuple[int, int]:
    down, across = box[0] / height, box[1] / width
    if across < down:
        return max(min(int(height * across), box[0]), 1), box[1]
    return box[0], max(min(int(width * down), box[1]), 1)
