"""How sharp and how blank a picture is. Both are judged at one size, so that large and small pictures compare."""

import numpy as np
from PIL import Image

_SIDE = 512
_ROUNDING = 1.5  # the bend, in grey levels, that rounding alone gives a smooth slope
_SAME_COLOUR = 12  # levels, in any channel


def scores(picture: Image.Image | np.ndarray) -> tuple[float, float]:
    """Sharpness and blankness, each from 0 to 1."""
    small = _shrink(picture)
    return round(_sharpness(np.asarray(small.convert("L"), np.float32)), 4), round(_blankness(small), 4)


def _shrink(picture: Image.Image | np.ndarray) -> Image.Image:
    height, width = picture.shape[:2] if isinstance(picture, np.ndarray) else picture.size[::-1]
    scale = max(width, height, _SIDE) / _SIDE
    if isinstance(picture, np.ndarray):
        step = min(int(scale), height, 256)  # rows are averaged first, since Pillow would copy the whole array
        rows = picture[: height - height % step].reshape(-1, step, width, 3).sum(axis=1, dtype=np.uint16)
        picture = Image.fromarray((rows // step).astype(np.uint8))
    size = max(1, round(width / scale)), max(1, round(height / scale))
    return picture.resize(size, Image.Resampling.BICUBIC, reducing_gap=1)


def _sharpness(grey: np.ndarray) -> float:
    """How abruptly the strongest edges bend, for their height. Neither contrast nor empty space changes it."""
    slope = bend = 0.0
    for axis in (0, 1):
        steps = np.diff(grey, axis=axis)
        slope += _fourth_powers(steps)
        bend += _fourth_powers(np.diff(steps, axis=axis))
    slope, bend = (slope / grey.size) ** 0.25, (bend / grey.size) ** 0.25
    return max(0.0, bend - _ROUNDING) / (2 * slope) if slope else 0.0


def _fourth_powers(values: np.ndarray) -> float:
    return float(np.square(np.square(values)).sum())


def _blankness(picture: Image.Image) -> float:
    """The share of the pixels that have the picture's median colour."""
    counts = np.reshape(picture.histogram(), (3, 256)).cumsum(axis=1)
    medians = (2 * counts < counts[:, -1:]).sum(axis=1, keepdims=True)
    differs = np.abs(np.arange(256) - medians) > _SAME_COLOUR
    marks = picture.point((255 * differs).ravel().tolist()).convert("L")
    return marks.histogram()[0] / (picture.width * picture.height)
