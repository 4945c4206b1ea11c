"""JPEGs: a quick way to decode the usual ones, and a check for those that were cut short."""

import io

import numpy as np
import simplejpeg
from PIL import Image

from pipeline.media.image.colour import profile_transform

FORMATS = ("JPEG", "MPO")
_SCAN, _END = b"\xff\xda", b"\xff\xd9"


def decode_plain(image: Image.Image, data: bytes) -> np.ndarray | None:
    """The pixels that Pillow would give, without its copies to and from four bytes a pixel.

    None if the colours need converting, or if libjpeg has any complaint.
    """
    if image.format not in FORMATS or image.mode not in ("RGB", "L"):
        return None
    if profile_transform(image.info.get("icc_profile"), image.mode):
        return None
    room = np.empty((image.height, image.width, 3), np.uint8)  # the size that was checked against the limit
    try:
        pixels = simplejpeg.decode_jpeg(data, "RGB", fastdct=False, fastupsample=False, buffer=room, strict=True)
    except ValueError:
        return None
    return room if pixels.shape == room.shape else None


def decode_reduced(image: Image.Image, data: bytes, least: tuple[int, int]) -> Image.Image | np.ndarray | None:
    """In sRGB, at a half, a quarter or an eighth of its sides, which stay as long as `least`, or else None."""
    scale = next((by for by in (8, 4, 2) if image.width >= by * least[0] and image.height >= by * least[1]), None)
    if scale is None or image.format not in FORMATS or image.mode != "RGB":
        return None
    width, height = (-(-side // scale) for side in image.size)
    room = np.empty((height, width, 3), np.uint8)
    try:
        pixels = simplejpeg.decode_jpeg(
            data, "RGB", fastdct=False, fastupsample=False, min_height=height, min_width=width, buffer=room, strict=True
        )
    except ValueError:
        return None
    transform = profile_transform(image.info.get("icc_profile"), "RGB")
    return transform.apply(Image.fromarray(pixels)) if transform else pixels


def ends_early(image: Image.Image, data: bytes) -> bool:
    """libjpeg makes up the rest of a cut JPEG that was padded with zeros, or closed with an end marker."""
    if data.endswith(bytes(32)) and data.rfind(_END) < data.rfind(_SCAN):
        return True
    if image.getpixel((image.width - 1, image.height - 1)) not in (128, (128, 128, 128)):
        return False
    # That is the grey which it fills with. A whole picture is the same whatever follows its last block.
    body, end, trailer = data.rpartition(_END)
    try:
        other = Image.open(io.BytesIO(body + bytes(range(1, 255)) + end + trailer), formats=["JPEG"])
        return other.tobytes() != image.tobytes()
    except OSError:
        return False
