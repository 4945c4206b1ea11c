"""Which of the images in a TIFF file are pages."""

import io
from contextlib import suppress
from typing import IO

from PIL import ExifTags, Image
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from pipeline.errors import RowError

_MOST_IMAGES = 1000  # that are looked at
_REDUCED, _MASK = 1, 4  # bits of NewSubfileType
_OLD_REDUCED = 2  # a value of SubfileType


def seek_only_page(image: Image.Image, data: bytes) -> None:
    """Thumbnails, the levels of a pyramid and masks belong to a page, and may come before it."""
    is_page, _ = directories(io.BytesIO(data), _MOST_IMAGES)
    if (pages := sum(is_page)) > 1:
        count = f"{pages:,} or more" if len(is_page) == _MOST_IMAGES else pages
        raise RowError(
            "unsupported_media",
            f"it is a TIFF of {count} pages, and a row takes single pictures: set input.pages to read them",
        )
    if pages:
        image.seek(is_page.index(True))


def directories(file: IO[bytes], most: int) -> tuple[list[bool], bool]:
    """Whether each image is a page, and whether their chain ends as it should.

    It reads only tags: Pillow's own count of frames fails on a mask, or on any mode that it cannot decode.
    """
    head = file.read(16)
    tags = ImageFileDirectory_v2(head[: 16 if head[2] == 43 else 8])  # 43 is BigTIFF
    is_page: dict[int, bool] = {}
    with suppress(TypeError, ValueError, OverflowError):  # a broken link ends the chain
        while (start := tags.next) and start not in is_page and len(is_page) < most:
            file.seek(start)
            tags.load(file)
            is_page[start] = (
                ExifTags.Base.ImageWidth in tags
                and not tags.get(ExifTags.Base.NewSubfileType, 0) & (_REDUCED | _MASK)
                and tags.get(ExifTags.Base.SubfileType) != _OLD_REDUCED
            )
    return list(is_page.values()), not tags.next
