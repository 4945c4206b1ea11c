"""Resizing and tiling of [height, width, 3] uint8 images."""

import warnings
from functools import cache

import numpy as np
from PIL import Image

from pipeline.errors import ConfigError

_MODES = {
    Image.Resampling.LANCZOS: "lanczos",
    Image.Resampling.BILINEAR: "bilinear",
    Image.Resampling.BICUBIC: "bicubic",
}

warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


def resampling(number: int) -> Image.Resampling:
    """The filter that a processor's `resample` names."""
    if number not in _MODES:
        raise ConfigError(f"The checkpoint's processor asks for resampling filter {number}, which mmpipe lacks.")
    return Image.Resampling(number)


def resize(image: np.ndarray, height: int, width: int, resample: Image.Resampling) -> np.ndarray:
    """Torch's vectorised uint8 kernel, which transformers' processors use too."""
    if image.shape[:2] == (height, width):
        return np.ascontiguousarray(image)
    if resample == Image.Resampling.LANCZOS and not _torch_has_lanczos():
        return resize_with_pillow(image, height, width, resample)
    import torch

    # The batch axis goes on first. Added last, its stride hides that the pixels are interleaved,
    # and torch then spends most of its time converting them.
    batch = torch.from_numpy(np.ascontiguousarray(image))[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(batch, (height, width), mode=_MODES[resample], antialias=True)
    return resized.permute(0, 2, 3, 1)[0].contiguous().numpy()


def resize_with_pillow(image: np.ndarray, height: int, width: int, resample: Image.Resampling) -> np.ndarray:
    return np.array(Image.fromarray(image).resize((width, height), resample))


def pad(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Add black on the right and below."""
    if image.shape[:2] == (height, width):
        return image
    canvas = np.zeros((height, width, 3), np.uint8)
    canvas[: image.shape[0], : image.shape[1]] = image
    return canvas


def tile(canvas: np.ndarray, overview: np.ndarray) -> np.ndarray:
    """Cut the canvas into squares of the overview's size, row by row, and put the overview last."""
    side = overview.shape[0]
    rows, columns = canvas.shape[0] // side, canvas.shape[1] // side
    tiles = np.empty((rows * columns + 1, side, side, 3), np.uint8)
    squares = canvas.reshape(rows, side, columns, side, 3).swapaxes(1, 2)
    tiles[:-1].reshape(squares.shape)[...] = squares
    tiles[-1] = overview
    return tiles


@cache
def _torch_has_lanczos() -> bool:
    import torch

    try:
        torch.nn.functional.interpolate(torch.zeros(1, 1, 2, 2), (1, 1), mode="lanczos", antialias=True)
    except (NotImplementedError, ValueError):
        return False
    return True
