"""SmolVLM and Idefics3: an image is stretched over a grid of tiles, and an overview follows them."""

import math
from typing import Any

import numpy as np

from pipeline.config.model import ModelConfig
from pipeline.errors import ConfigError
from pipeline.models import pixels
from pipeline.models.base import Family
from pipeline.models.checkpoint import Checkpoint
from pipeline.records import Layout, MediaInfo, Prepared

_LONGEST_EDGE = 4096
_MOST_TILES_A_SIDE = 6  # the tokenizer names no row or column beyond this
_UNSPLIT = (0, 0)


class SmolVLM(Family):
    """`Prepared.data` is [tiles, side, side, 3]. The grid is (rows, columns), or (0, 0) for one tile."""

    name = "smolvlm"
    size_settings = ("max_tiles",)
    takes_pipeline_stages = False

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        super().__init__(checkpoint, config)
        settings = self.processor_settings()
        self.image_mean = tuple(settings.get("image_mean", (0.5,) * 3))
        self.image_std = tuple(settings.get("image_std", (0.5,) * 3))
        self.resample = pixels.resampling(settings.get("resample", 1))
        self.tile_size: int = settings["max_image_size"]["longest_edge"]
        self.longest_edge: int | None = settings["size"]["longest_edge"] if settings.get("do_resize", True) else None
        self.split: bool = settings.get("do_image_splitting", True)
        if config.max_tiles is not None:
            self._limit_tiles(config.max_tiles)
        patches = self.tile_size // checkpoint.config["vision_config"].get("patch_size", 32)
        self.tile_tokens: int = (patches // checkpoint.config.get("scale_factor", 2)) ** 2
        self.patches_per_row = patches**2 // self.tile_tokens
        self.media_tokens = {"image": self.marker("<image>")}
        self._layouts: dict[tuple[int, int], Layout] = {}

    def _limit_tiles(self, max_tiles: int) -> None:
        most = min(_MOST_TILES_A_SIDE, _LONGEST_EDGE // self.tile_size) ** 2
        if max_tiles > most:
            raise ConfigError(f"model.max_tiles is {max_tiles}, but {self.config.name} takes at most {most}.")
        side = math.isqrt(max_tiles)
        self.split = side > 1
        if self.split:
            self.longest_edge = side * self.tile_size

    @property
    def preprocessing(self) -> dict[str, Any]:
        return {"longest_edge": self.longest_edge, "split": self.split}

    @property
    def processor_kwargs(self) -> dict[str, Any]:
        if self.config.max_tiles is None:
            return {}
        if not self.split:
            return {"do_image_splitting": False}
        return {"do_image_splitting": True, "do_resize": True, "size": {"longest_edge": self.longest_edge}}

    def layout(self, info: MediaInfo) -> Layout:
        grid = self._grid(*self._scaled(info.height, info.width))
        if grid not in self._layouts:
            edge, run = "<fake_token_around_image>", "<image>" * self.tile_tokens
            lines = [
                "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{run}" for column in range(grid[1])) + "\n"
                for row in range(grid[0])
            ]
            text = "".join(lines) + ("\n" if lines else "") + f"{edge}<global-img>{run}{edge}"
            self._layouts[grid] = Layout(tuple(self.tokenizer.encode(text)), self.media_tokens["image"], grid)
        return self._layouts[grid]

    def prepare(self, media: np.ndarray, info: MediaInfo) -> Prepared:
        side = self.tile_size
        scaled = self._scaled(info.height, info.width)
        grid = self._grid(*scaled)
        if media.shape[:2] == (info.height, info.width):
            # Each step resamples the one before, as the stock processor does: a shortcut gives other pixels.
            media = pixels.resize(media, *scaled, self.resample)
        width, height = self.input_size(info)
        canvas = pixels.resize(media, height, width, self.resample)
        if grid == _UNSPLIT:
            tiles = canvas[None]
        else:
            tiles = pixels.tile(canvas, pixels.resize(canvas, side, side, self.resample))
        return Prepared("image", tiles, grid, len(tiles) * self.tile_tokens)

    def input_size(self, info: MediaInfo) -> tuple[int, int]:
        rows, columns = self._grid(*self._scaled(info.height, info.width))
        return max(columns, 1) * self.tile_size, max(rows, 1) * self.tile_size

    def _scaled(self, height: int, width: int) -> tuple[int, int]:
        if self.longest_edge is None:
            return height, width
        long = min(self.longest_edge, _LONGEST_EDGE)
        short = _short_side(height, width, long)
        short = max(short + short % 2, 1)
        return (short, long) if width >= height else (long, short)

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        long = math.ceil(max(height, width) / self.tile_size)
        if not self.split or long == 1:
            return _UNSPLIT
        short = max(math.ceil(_short_side(height, width, long * self.tile_size) / self.tile_size), 1)
        return (short, long) if width >= height else (long, short)


def _short_side(height: int, width: int, long: int) -> int:
    # In floating point and in this order, so that it truncates where the stock processor does.
    ratio = width / height
    return int(long / ratio) if width >= height else int(long * ratio)
