"""Inkling's towers: a hierarchy of matmuls over each image patch, and a sum of look-ups a sound frame."""

from __future__ import annotations

import math
from itertools import combinations, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from pipeline.models.inkling.lanczos import enlarge
from pipeline.models.towers.base import Tower
from pipeline.models.towers.patches import PatchEmbedding
from pipeline.models.towers.weights import Linear, Weights

if TYPE_CHECKING:
    from collections.abc import Sequence

    from pipeline.models.base import Family
    from pipeline.records import Prepared

VISUAL = "model.visual."
AUDIO = "model.audio."
EPS = 1e-6
PADDING = -1  # on the scale of 0 to 255


class Scale(NamedTuple):
    """What one vector stands for, between two layers."""

    frames: int
    side: int  # pixels
    width: int


class ImageEncoder:
    def __init__(self, family: Family, weights: Weights, config: dict[str, Any]) -> None:
        self.patch = config["patch_size"]
        layers = config.get("n_layers") or config["num_hidden_layers"]
        scales = plan_scales(config["temporal_patch_size"], self.patch, layers)
        scales[-1] = scales[-1]._replace(width=family.hidden_size)
        self.folds = [after.side // before.side for before, after in pairwise(scales)]
        matrices = []
        for index, (before, after) in enumerate(pairwise(scales)):
            frames, inputs = after.frames // before.frames, self.folds[index] ** 2 * before.width
            matrix = weights.take(f"{VISUAL}layers.linear_{index}.weight", after.width, frames * inputs)
            matrices.append(matrix.view(-1, frames, inputs).sum(dim=1))  # every frame is the same
        kernel = matrices[0].view(-1, self.folds[0], self.folds[0], 3).permute(0, 3, 1, 2)
        self.first = PatchEmbedding(kernel, None, family.image_mean, family.image_std)
        self.later = [Linear(matrix, None) for matrix in matrices[1:]]
        self.norms = [
            weights.take(f"{VISUAL}layers.norm_{index}.weight", scale.width) for index, scale in enumerate(scales[1:-1])
        ]
        self.final_norm = _final_norm(weights, VISUAL, config.get("use_vision_norm", True), family.hidden_size)

    def __call__(self, data: torch.Tensor, items: Sequence[Prepared]) -> torch.Tensor:
        x = self.first(self._nest(self._cut(data, items)))
        for norm, linear in zip(self.norms, self.later, strict=True):
            x = linear(F.gelu(_rms_norm(x, norm)).view(-1, linear.weight.shape[1]))
        return _rms_norm(x, self.final_norm)

    def _cut(self, data: torch.Tensor, items: Sequence[Prepared]) -> torch.Tensor:
        """[patches, side, side, 3] int16, as the padding is no uint8."""
        patches = []
        for item, pixels in zip(items, data.split([item.data.size for item in items]), strict=True):
            (rows, columns), (height, width) = item.grid, item.enlarged or item.data.shape[:2]
            canvas = data.new_full((rows * self.patch, columns * self.patch, 3), PADDING, dtype=torch.int16)
            canvas[:height, :width] = enlarge(pixels.view(item.data.shape), height, width)
            squares = canvas.view(rows, self.patch, columns, self.patch, 3).transpose(1, 2)
            patches.append(squares.flatten(0, 1))
        return torch.cat(patches)

    def _nest(self, patches: torch.Tensor) -> torch.Tensor:
        """Order pixels so that what each layer gathers is consecutive, and no layer has to move data."""
        levels = [fold for fold in reversed(self.folds) if fold > 1]
        axes = [1 + level + axis * len(levels) for level in range(len(levels)) for axis in (0, 1)]
        return patches.view(-1, *levels, *levels, 3).permute(0, *axes, -1)


class AudioEncoder:
    def __init__(self, family: Family, weights: Weights, config: dict[str, Any]) -> None:
        bands, levels = config["n_mel_bins"], config["mel_vocab_size"]
        self.table = weights.take(AUDIO + "encoder.weight", bands * levels, family.hidden_size)
        self.levels = torch.arange(levels, device=weights.device)
        self.final_norm = _final_norm(weights, AUDIO, config.get("use_audio_norm", True), family.hidden_size)

    def __call__(self, data: torch.Tensor, items: Sequence[Prepared]) -> torch.Tensor:
        """With so few levels, a matmul sums each band's row faster than look-ups do."""
        chosen = (data[:, None] == self.levels).view(-1, len(self.table))
        return _rms_norm(chosen.to(self.table.dtype) @ self.table, self.final_norm)


class InklingTower(Tower):
    gpu_batch_tokens = 16_384

    def __init__(self, family: Family, weights: Weights) -> None:
        super().__init__(weights.device, weights.dtype)
        config = family.checkpoint.config
        self.encoders: dict[str, ImageEncoder | AudioEncoder] = {}
        if "image" in family.kinds:
            self.encoders["image"] = ImageEncoder(family, weights, config["vision_config"])
        if "audio" in family.kinds:
            self.encoders["audio"] = AudioEncoder(family, weights, config["audio_config"])

    def tokens(self, item: Prepared) -> int:
        return item.rows

    def encode(self, data: torch.Tensor, items: Sequence[Prepared]) -> torch.Tensor:
        return self.encoders[items[0].kind](data, items)


def plan_scales(frames: int, patch: int, layers: int) -> list[Scale]:
    """The checkpoint does not store its layers' scales: they follow from these three numbers.

    A patch grows by one prime factor at a time, in space and then in time. The layers stop at the
    sizes that lie nearest to even steps on a logarithmic scale.
    """
    sizes = [(1, side) for side in _growth(patch)] + [(count, patch) for count in _growth(frames)]
    options = [Scale(1, 1, 3)] + [Scale(t, side, math.ceil(3 * t * side**2 / 64) * 64) for t, side in sizes]
    ideal = np.linspace(0, math.log(3 * frames * patch**2), layers + 1)
    misses = np.abs(ideal[:, None] - np.log([scale.frames * scale.side**2 for scale in options]))
    if layers < len(options):
        choices = combinations(range(len(options)), layers + 1)
        picks = min(choices, key=lambda choice: misses[range(layers + 1), choice].sum())
    else:
        picks = tuple(misses.argmin(axis=1))
    return [options[0], *(options[pick] for pick in picks[1:-1]), options[-1]]


def _growth(number: int) -> list[int]:
    """The running products of a number's prime factors, largest factor first: 40 gives 5, 10, 20, 40."""
    if number == 1:
        return []
    smallest = next(factor for factor in range(2, number + 1) if number % factor == 0)
    return [*_growth(number // smallest), number]


def _final_norm(weights: Weights, prefix: str, used: bool, width: int) -> torch.Tensor | None:
    return weights.take(prefix + "final_norm.weight", width) if used else None


def _rms_norm(x: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
    return x if weight is None else F.rms_norm(x, weight.shape, weight, EPS)


def load(family: Family, device: torch.device, dtype: torch.dtype) -> Tower:
    with Weights(family, (VISUAL, AUDIO), device, dtype) as weights:
        return InklingTower(family, weights)
