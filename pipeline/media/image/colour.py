"""Any mode, depth, profile and transparency to opaque 8-bit sRGB."""

import functools
import io

import numpy as np
from PIL import ExifTags, Image, ImageCms

_LOW_DEPTH_SCALE = {"L;2": 85, "L;4": 17}


def to_srgb(image: Image.Image, background: tuple[int, ...]) -> Image.Image:
    """Takes an image as opened, and loads it."""
    _scale_transparent_colour(image)
    image.load()
    profile = image.info.get("icc_profile")
    alpha = None
    if image.mode.startswith(("I", "F")):
        image, alpha = _reduce_depth(image)
    elif image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("1", "L", "LA", "La") else "RGBA")
        alpha = image.getchannel("A")
        image = image.convert(image.mode[:-1])
    elif image.mode not in ("RGB", "L", "CMYK", "LAB"):
        image = image.convert("RGB")

    if transform := profile_transform(profile, image.mode):
        image = transform.apply(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is None:
        return image
    canvas = Image.new("RGB", image.size, background)
    canvas.paste(image, mask=alpha)
    return canvas


def profile_transform(profile: object, mode: str) -> ImageCms.ImageCmsTransform | None:
    """From an image's `icc_profile`, whatever that holds, to sRGB. None if there is nothing to apply."""
    return _transform(profile, mode) if profile and isinstance(profile, bytes) else None


def _scale_transparent_colour(image: Image.Image) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but leaves its transparent colour at the stored depth."""
    colour = image.info.get("transparency")
    tiles = getattr(image, "tile", None)
    if image.format != "PNG" or colour is None or not tiles:
        return
    stored = tiles[0].args
    if stored == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in colour)
    elif stored in _LOW_DEPTH_SCALE and colour * _LOW_DEPTH_SCALE[stored] <= 255:
        image.info["transparency"] = colour * _LOW_DEPTH_SCALE[stored]


def _reduce_depth(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Deep grey to 8 bits, over the range of its type. Floats and 32-bit integers declare none."""
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16"):
        bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
        grey = (values >> (bits - 8)).astype(np.uint8)
        if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
            grey = 255 - grey
    else:
        finite = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
        low, high = min(float(finite.min()), 0), float(finite.max())
        tops = (1, 255, 65535) if image.mode == "F" else (65535,) if image.format == "PPM" else (255, 65535)
        top = next((top for top in tops if high <= top and low == 0), max(high, low + 1))
        grey = np.rint((finite / 2 - low / 2) * (510 / (top - low))).astype(np.uint8)
    colour = image.info.get("transparency")
    alpha = None if colour is None else Image.fromarray((values != colour).astype(np.uint8) * 255)
    return Image.fromarray(grey), alpha


@functools.lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is broken, meant for another mode, or sRGB but for rounding."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError, ValueError):
        return None
    if mode not in ("RGB", "L"):
        return transform
    steps = np.arange(0, 256, 15, dtype=np.uint8)
    probe = Image.fromarray(np.stack(np.meshgrid(steps, steps, steps), -1).reshape(1, -1, 3)).convert(mode)
    change = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
