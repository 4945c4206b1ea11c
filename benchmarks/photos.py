"""Distinct real pictures for benchmarks: seeded crops of the public-domain and CC0 photos in scikit-image."""

import io
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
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


def jpegs(count: int, crops: int = 512) -> Iterator[bytes]:
    """Many, quickly: each crop comes back with another quantisation table, and so with other pixels."""
    with ProcessPoolExecutor() as pool:
        originals = list(pool.map(jpeg, range(min(count, crops)), chunksize=16))
    for number in range(count):
        turn, crop = divmod(number, crops)
        file = bytearray(originals[crop])
        steps = file.index(b"\xff\xdb") + 6  # past the marker, length, table number and the mean's step
        for place, digit in enumerate(reversed(np.base_repr(turn, 4))):
            file[steps + place] += int(digit)
        yield bytes(file)
