"""Inkling: one token for each patch of an image, and for each 50 ms of a clip."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from pipeline.config.model import ModelConfig
from pipeline.errors import ConfigError, RowError
from pipeline.models import pixels
from pipeline.models.base import DEFAULT_MAX_PIXELS, Family
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.inkling.audio import HOP, SAMPLE_RATE, MelLevels
from pipeline.models.inkling.chat import MEDIA_MARKERS, InklingChat
from pipeline.models.thought import Thought
from pipeline.models.tokenizer import Tokenizer
from pipeline.records import Layout, MediaInfo, MediaKind, Prepared

# vLLM doubles an image's sides, but takes its long edge no further than this.
_DOUBLED_EDGE = 2048
_MOST_AUDIO_TOKENS = 12_000
_TOWERS: dict[MediaKind, str] = {"image": "vision_config", "audio": "audio_config"}
_EMBED_TOKENS = {"image": 200054, "audio": 200053}


class Inkling(Family):
    """An image's `Prepared.data` is [height, width, 3], and its grid is (rows, columns) of patches.

    The tower enlarges the image. The grid overhangs it, so the tower also pads it, with a value that is no uint8.
    A clip's data is [frames, bands] of levels, and its grid is (frames,).
    """

    name = "inkling"
    size_settings = ("min_pixels", "max_pixels")
    has_vllm_cpu_kernels = False
    image_mean = (0.48145466, 0.4578275, 0.40821073)
    image_std = (0.26862954, 0.2613026, 0.2757771)

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        super().__init__(checkpoint, config)
        towers = {kind: checkpoint.config.get(section) or {} for kind, section in _TOWERS.items()}
        self.media_tokens = {
            kind: self.marker(MEDIA_MARKERS[kind])
            for kind, tower in towers.items()
            if tower.get("decoder_dmodel", tower.get("text_hidden_size"))
        }
        self.patch_size: int = towers["image"].get("patch_size") or 40
        self.max_pixels = config.max_pixels or max(4 * DEFAULT_MAX_PIXELS, config.min_pixels or 0)
        if "image" not in self.kinds and (config.min_pixels or config.max_pixels):
            raise ConfigError(f"{config.name} takes no images, so leave model.min_pixels and max_pixels unset.")
        if self.max_pixels < self.patch_size**2:
            raise ConfigError(f"model.max_pixels must be at least {self.patch_size**2}, which is one patch.")
        audio = towers["audio"]
        self.mel_levels = MelLevels(
            audio.get("n_mel_bins", 80),
            audio.get("mel_vocab_size", 16),
            audio.get("dmel_min_value", -7.0),
            audio.get("dmel_max_value", 2.0),
        )

    @property
    def preprocessing(self) -> dict[str, Any]:
        return {"min_pixels": self.config.min_pixels, "max_pixels": self.max_pixels}

    @property
    def context_length(self) -> int:
        return self.text_config.get("model_max_length") or super().context_length

    @cached_property
    def stop_token_ids(self) -> tuple[int, ...]:
        return self.declared_stop_token_ids  # a thought ends as an answer does, so that token cannot stop it

    @cached_property
    def declared_stop_token_ids(self) -> tuple[int, ...]:
        return (self.marker("<|content_model_end_sampling|>"),)

    @cached_property
    def thought(self) -> Thought:
        markers = self.marker("<|content_thinking|>"), self.marker("<|end_message|>")
        return Thought(markers, bridge=(self.marker("<|message_model|>"),))

    def open_chat(self, tokenizer: Tokenizer) -> InklingChat:
        return InklingChat(tokenizer, self.config.chat_template_kwargs)

    def sharded_sizes(self) -> list[int]:
        names = ("swa_num_attention_heads", "dense_intermediate_size", "hidden_size")
        return super().sharded_sizes() + [size for name in names if (size := self.text_config.get(name))]

    def key_value_heads(self) -> list[int]:
        return [*super().key_value_heads(), self.text_config.get("swa_num_key_value_heads") or 1]

    def layout(self, info: MediaInfo) -> Layout:
        if info.kind not in self.kinds:
            raise RowError("unsupported_media", f"{self.config.name} takes no {info.kind}.")
        grid = self._audio_grid(info.width) if info.kind == "audio" else self._image_grid(info)
        token = self.checkpoint.config.get(f"{info.kind}_token_id", _EMBED_TOKENS[info.kind])
        return Layout((self.media_tokens[info.kind],) + (token,) * math.prod(grid), token, grid)

    def prepare(self, media: np.ndarray, info: MediaInfo) -> Prepared:
        grid = self.layout(info).grid
        if info.kind == "audio":
            return Prepared("audio", self.mel_levels(media), grid, grid[0])
        height, width = self._scaled(info)
        if height < media.shape[0] or width < media.shape[1]:
            media = _resize(media, height, width)
        return Prepared("image", np.ascontiguousarray(media), grid, math.prod(grid), (height, width))

    def input_size(self, info: MediaInfo) -> tuple[int, int]:
        return super().input_size(info) if info.kind == "audio" else self._scaled(info)[::-1]

    def fit_for_stock(self, media: np.ndarray, info: MediaInfo) -> np.ndarray:
        if info.kind == "audio" or self._scaled(info) == _doubled(info.height, info.width):
            return media
        height, width = self._scaled(info)
        if max(height, width) >= _DOUBLED_EDGE:
            return _resize(media, height, width)
        # vLLM's doubling cannot be turned off. These halves double to the same grid.
        return _resize(media, math.ceil(height / 2), max(width // 2, 1))

    def _image_grid(self, info: MediaInfo) -> tuple[int, ...]:
        height, width = self._scaled(info)
        return math.ceil(height / self.patch_size), width // self.patch_size + 1

    def _audio_grid(self, samples: int) -> tuple[int, ...]:
        frames = math.ceil(samples / HOP)
        if not 0 < frames <= _MOST_AUDIO_TOKENS:
            raise RowError(
                "unsupported_media",
                f"The clip lasts {samples / SAMPLE_RATE:g} s, and Inkling takes clips of more than 0 "
                f"and at most {_MOST_AUDIO_TOKENS * HOP // SAMPLE_RATE} s.",
            )
        return (frames,)

    def _scaled(self, info: MediaInfo) -> tuple[int, int]:
        area = info.height * info.width
        if self.config.min_pixels is None:
            height, width = _doubled(info.height, info.width)
        else:
            grow = math.sqrt(max(self.config.min_pixels / area, 1))
            height, width = math.ceil(info.height * grow), math.ceil(info.width * grow)
        if height * width <= self.max_pixels:
            return height, width
        scale = math.sqrt(self.max_pixels / area)
        return max(int(info.height * scale), 1), max(int(info.width * scale), 1)


def _doubled(height: int, width: int) -> tuple[int, int]:
    long = max(height, width)
    ratio = min(2 * long, max(_DOUBLED_EDGE, long)) / long
    return int(height * ratio + 0.5), int(width * ratio + 0.5)


def _resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    # The stock processor uses Pillow's Lanczos. Torch's is four times as fast, and at most two levels from it.
    return pixels.resize(image, height, width, Image.Resampling.LANCZOS)
