"""The pages of a TIFF. Each is the picture that it would be in a file of its own."""

import numpy as np
from PIL import ExifTags, Image

from pipeline.config.media import MediaConfig
from pipeline.errors import RowError
from pipeline.media.image import pixels, tiff
from pipeline.media.image.colour import to_srgb
from pipeline.media.parts.base import Address, Found, Size

_MOST_IMAGES = 1 << 20
_FAX_SHAPES = (1.5, 2.5)  # a fax in standard mode has half as many lines to an inch as columns


class Tiff:
    format = "tiff"

    def __init__(self, path: str, config: MediaConfig) -> None:
        self._config = config
        self._file = open(path, "rb")  # noqa: SIM115
        is_page, is_whole = tiff.directories(self._file, _MOST_IMAGES)
        # Where the chain of images breaks, one failed page stands for all that were lost.
        self._indices = [at for at, page in enumerate(is_page) if page] + [None] * (not is_whole)
        self.length = len(self._indices)
        self._file.seek(0)
        pixels.set_limits(config)
        self._image = Image.open(self._file, formats=["TIFF"])

    def find(self, where: float, keyed: bool) -> Found:
        size = self._seek(int(where))
        return Found((int(where),), size, pixels.hash_pixels(self._load(size)) if keyed else None)

    def draw(self, address: Address, size: Size) -> np.ndarray:
        return np.asarray(self._load(self._seek(address[0])))

    def close(self) -> None:
        self._file.close()

    def _seek(self, number: int) -> Size:
        if (index := self._indices[number - 1]) is None:
            raise RowError("undecodable", "the TIFF is cut short or damaged here, so any later pages are lost")
        self._image.seek(index)
        width, height = self._image.size
        tags = self._image.getexif()
        across, down = (float(tags.get(tag, 0)) for tag in (ExifTags.Base.XResolution, ExifTags.Base.YResolution))
        if down and _FAX_SHAPES[0] < across / down < _FAX_SHAPES[1]:
            if width == tags[ExifTags.Base.ImageWidth]:
                height = round(height * across / down)
            else:  # its orientation tag has turned it
                width = round(width * across / down)
        pixels.check_pixels(width, height, self._config)
        return width, height

    def _load(self, size: Size) -> Image.Image:
        image = to_srgb(self._image, self._config.background_rgb)
        return image if image.size == size else image.resize(size, Image.Resampling.BILINEAR)
