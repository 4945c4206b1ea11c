"""Images as a person sees them: upright, opaque, 8-bit sRGB. An animation gives its first frame."""

import functools
import hashlib
import io
import types
import warnings
from collections.abc import Callable
from typing import IO, TypeVar, cast

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from pipeline.config.media import MediaConfig
from pipeline.errors import RowError
from pipeline.io.keys import hash_bytes
from pipeline.media.image import jpeg, tiff
from pipeline.media.image.colour import to_srgb
from pipeline.media.image.repair import drop_metadata
from pipeline.media.unsupported import explain_unknown

T = TypeVar("T")
Picture = Image.Image | np.ndarray  # as its decoder gave it, since converting costs a copy

# Pillow knows more, but some of those run other programs on the data.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("ignore", module=r"PIL\.(Tiff|Jpeg|Png)ImagePlugin")  # about broken metadata
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def decode(data: bytes, config: MediaConfig, least: tuple[int, int] | None = None) -> Picture:
    """Given the `least` width and height that will do, a JPEG may come smaller than it is."""

    def normalise(image: Image.Image, orientation: int) -> Picture:
        stored = least and (least[::-1] if orientation >= 5 else least)
        if stored and (reduced := jpeg.decode_reduced(image, data, stored)) is not None:
            return as_image(reduced).transpose(_TURNS[orientation]) if orientation in _TURNS else reduced
        if orientation == 1 and (pixels := jpeg.decode_plain(image, data)) is not None:
            return pixels
        if image.format in jpeg.FORMATS and jpeg.ends_early(image, data):
            raise RowError("undecodable", "the image is truncated")
        image = to_srgb(image, config.background_rgb)
        return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image

    return _read(data, config, normalise)


def measure(data: bytes, config: MediaConfig) -> tuple[int, int]:
    """The size that `decode` would give, from the header."""

    def size(image: Image.Image, orientation: int) -> tuple[int, int]:
        return (image.height, image.width) if orientation >= 5 else image.size

    return _read(data, config, size)


def stored_as(data: bytes, config: MediaConfig) -> tuple[str, int]:
    """The file's format, and the orientation tag that `decode` turns it by."""

    def facts(image: Image.Image, orientation: int) -> tuple[str, int]:
        return "jpeg" if image.format in jpeg.FORMATS else str(image.format).lower(), orientation

    return _read(data, config, facts)


def size_of(picture: Picture) -> tuple[int, int]:
    return (picture.shape[1], picture.shape[0]) if isinstance(picture, np.ndarray) else picture.size


def as_image(picture: Picture) -> Image.Image:
    return Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture


def hash_pixels(picture: Picture) -> str:
    """The key of the picture as a PPM file, which is its size and then its pixels. They are never copied whole."""
    if isinstance(picture, np.ndarray):
        return hash_bytes(b"P6\n%d %d\n255\n" % size_of(picture), picture.data)
    hasher = hashlib.sha256()
    picture.save(cast(IO[bytes], types.SimpleNamespace(write=hasher.update)), "PPM")
    return hasher.hexdigest()[:32]


def check_pixels(width: int, height: int, config: MediaConfig) -> None:
    if width * height > (most := config.max_pixels):
        raise RowError("too_large", f"its {width} x {height} pixels are more than media.max_pixels ({most:,})")


def set_limits(config: MediaConfig) -> None:
    """Both are process-wide, and other libraries change them."""
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, config.max_pixels)


def _read(data: bytes, config: MediaConfig, use: Callable[[Image.Image, int], T]) -> T:
    set_limits(config)
    try:
        image = Image.open(io.BytesIO(data), formats=_formats(data[4:8] == b"ftyp"))
        if image.format == "TIFF":
            tiff.seek_only_page(image, data)
        check_pixels(*image.size, config)
        return use(image, _orientation(image, data))
    except (RowError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise RowError("too_large", f"it has more pixels than media.max_pixels ({config.max_pixels:,})") from None
    except Exception as error:  # decoders raise many types on bad data
        if len(bare := drop_metadata(data)) < len(data):
            return _read(bare, config, use)
        if isinstance(error, UnidentifiedImageError):
            raise RowError("undecodable", explain_unknown(data)) from None
        raise RowError("undecodable", f"the image cannot be decoded ({str(error).strip()})") from None


@functools.cache
def _formats(boxed: bool) -> tuple[str, ...]:
    Image.init()
    if boxed:
        import pillow_heif

        pillow_heif.register_heif_opener()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _orientation(image: Image.Image, data: bytes) -> int:
    """The turn that is still to be made. Pillow turns a TIFF itself."""
    if image.format == "TIFF":
        return 1
    # A PNG's tag may follow its pixels, where asking for it decodes them.
    if image.format == "PNG" and "exif" not in image.info:
        if _tag_follows_pixels(data):
            image.load()
        elif not image.info.keys() & {"xmp", "Raw profile type exif"}:
            return 1
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # good pixels with broken metadata are used
        return 1
    return orientation if isinstance(orientation, int) and orientation in _TURNS else 1


def _tag_follows_pixels(data: bytes) -> bool:
    return b"eXIf" in data[-(1 << 16) :]
