"""Images, as [height, width, 3] uint8 in sRGB and upright."""

import re
from typing import Any

import numpy as np

from pipeline.config.media import MediaConfig
from pipeline.io.keys import hash_values
from pipeline.records import MediaInfo

SUFFIXES = "jpg jpeg jpe jfif mpo png apng webp avif heic heif hif gif tif tiff bmp ppm pgm pbm jp2"
SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0|P[1-6]\s+[\d#]"
    rb"|....ftyp(avi[fs]|he[iv][cxms]|m[is]f1)|\0\0\0\x0cjP  ",
    re.DOTALL,
)
IS_PICTURE, RATE = True, 0


def decode(data: bytes, config: MediaConfig) -> np.ndarray:
    from pipeline.media.image import pixels

    return np.asarray(pixels.decode(data, config))


def identify(data: bytes, config: MediaConfig, by: str, digest: str, perceptual: bool) -> MediaInfo:
    """By "bytes", only the header is read, unless the perceptual hash is wanted."""
    from pipeline.media.image import pixels
    from pipeline.media.image.perceptual import perceptual_hash

    by_pixels = by == "pixels"
    if not (by_pixels or perceptual):
        key = hash_values("image", digest, config.background_rgb)
        return MediaInfo(key, "image", *pixels.measure(data, config), digest)
    picture = pixels.decode(data, config)
    key = pixels.hash_pixels(picture) if by_pixels else hash_values("image", digest, config.background_rgb)
    look = perceptual_hash(pixels.as_image(picture)) if perceptual else None
    return MediaInfo(key, "image", *pixels.size_of(picture), digest, look=look)


def describe(info: MediaInfo) -> str:
    return f"{info.width}x{info.height}"


def for_vllm(decoded: np.ndarray) -> Any:
    from PIL import Image

    return Image.fromarray(decoded)
