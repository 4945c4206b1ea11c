"""Images, as [height, width, 3] uint8 in sRGB and upright."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.config.media import MediaConfig
from pipeline.io.keys import hash_values
from pipeline.media.measures import Measured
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
    """By "bytes", only the header is read, unless the perceptual hash or the scores are wanted."""
    from pipeline.media.image import pixels

    key = None if by == "pixels" else hash_values("image", digest, config.background_rgb)
    if key and not (perceptual or config.measure):
        return MediaInfo(key, "image", *pixels.measure(data, config), digest)
    picture = pixels.decode(data, config)
    info = MediaInfo(key or pixels.hash_pixels(picture), "image", *pixels.size_of(picture), digest)
    if perceptual:
        from pipeline.media.image.perceptual import perceptual_hash

        info = replace(info, look=perceptual_hash(pixels.as_image(picture)))
    if config.measure:
        from pipeline.media.image.quality import scores

        name, orientation = pixels.stored_as(data, config)
        sharpness, blankness = scores(picture)
        return Measured(
            **vars(info),
            format=name,
            bytes=len(data),
            sharpness=sharpness,
            blankness=blankness,
            orientation=orientation,
        )
    return info


def describe(info: MediaInfo) -> str:
    return f"{info.width}x{info.height}"


def for_vllm(decoded: np.ndarray) -> Any:
    from PIL import Image

    return Image.fromarray(decoded)
