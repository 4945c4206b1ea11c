"""Distinct real pictures for benchmarks: seeded crops of the public-domain and CC0 photos in scikit-image."""

import io
from functools import cache

import numpy as np
from PIL import Image
from skimage import data


@cache
def _photos() -> list[Image.Image]:
    return [Image.fromarray(photo()) for photo in (data.astronaut, data.chelsea, data.coffee, data.rocket)]


def jpeg(number: int, sides: tuple[int, int] = (256, 768)) -> bytes:
    random = np.random.default_rng(number)
    photo = _photos()[number % len(_photos())]
    left, top, right, bottom = random.uniform(0, 0.25, 4) * np.tile(photo.size, 2)
    size = tuple(random.integers(*sides, 2, endpoint=True).tolist())
    crop = photo.resize(size, Image.Resampling.BILINEAR, (left, top, photo.width - right, photo.height - bottom))
    file = io.BytesIO()
    crop.save(file, "JPEG", quality=90)
    return file.getvalue()
