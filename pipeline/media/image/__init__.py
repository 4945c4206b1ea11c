"""Images, as [height, width, 3] uint8 in sRGB and upright."""

import io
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
_REDUCED_FROM = 2_000_000  # pixels


def decode(data: bytes, config: MediaConfig) -> np.ndarray:
    from pipeline.media.image import pixels

    return np.asarray(pixels.decode(data, config))


def decode_reduced(data: bytes, config: MediaConfig, least: tuple[int, int]) -> np.ndarray:
    from pipeline.media.image import pixels

    return np.asarray(pixels.decode(data, config, least))


def is_reducible(data: bytes, info: MediaInfo, config: MediaConfig) -> bool:
    return config.reduce_jpegs and data.startswith(b"\xff\xd8") and info.width * info.height >= _REDUCED_FROM


def identify(data: bytes, config: MediaConfig, by: str, digest: str, perceptual: bool) -> MediaInfo:
    """A JPEG that is reduced gives the model other pixels than one that is not, so it has another key."""
    info = _identify(data, config, by, digest, perceptual)
    return replace(info, key=hash_values("reduced", info.key)) if is_reducible(data, info, config) else info


def _identify(data: bytes, config: MediaConfig, by: str, digest: str, perceptual: bool) -> MediaInfo:
    """By "bytes", only the header is read, unless the perceptual hash or the scores are wanted."""
    from pipeline.media.image import pixels

    key = None if by == "pixels" else hash_values("image", digest, config.background_rgb)
    if key and not (perceptual or config.measure):
        return MediaInfo(key, "image", *pixels.measure(data, config), digest)
    picture = pixels.decode(data, config)
    info = MediaInfo(key or pixels.hash_pixels(picture), "image", *pixels.size_of(picture), digest)
    return judged(info, picture, perceptual, pixels.stored_as(data, config) if config.measure else None, len(data))


def judged(info: MediaInfo, picture: Any, perceptual: bool, stored: tuple[str, int] | None, size: int) -> MediaInfo:
    """With its perceptual hash, and with its measures if `stored` gives its file's format and orientation."""
    if perceptual:
        from pipeline.media.image.perceptual import perceptual_hash
        from pipeline.media.image.pixels import as_image

        info = replace(info, look=perceptual_hash(as_image(picture)))
    if stored is None:
        return info
    from pipeline.media.image.quality import scores

    sharpness, blankness = scores(picture)
    return Measured(
        **vars(info), format=stored[0], bytes=size, sharpness=sharpness, blankness=blankness, orientation=stored[1]
    )


def as_png(decoded: np.ndarray) -> bytes:
    from PIL import Image

    Image.fromarray(decoded).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def describe(info: MediaInfo) -> str:
    return f"{info.width}x{info.height}"


def for_vllm(decoded: np.ndarray) -> Any:
    from PIL import Image

    return Image.fromarray(decoded)
