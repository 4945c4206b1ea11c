"""The `media` section of a job."""

from dataclasses import dataclass

from pipeline.config.fields import setting
from pipeline.errors import ConfigError


@dataclass(frozen=True)
class MediaConfig:
    background: str = setting("white", "index", "answers", always=True)
    """The colour that is put behind transparent pixels, as a name or as `'#808080'`."""
    max_pixels: int = setting(200_000_000, "index", always=True, ge=1)
    """An image with more pixels than this is a failed row, whereas `model.max_pixels` scales images down."""
    max_bytes: int = setting(256 << 20, "index", always=True, ge=1)
    """The most bytes that the file of one image or audio clip may hold."""
    max_per_row: int = setting(256, "index", always=True, ge=1)
    """The most images and audio clips that one row may hold."""
    max_seconds: float = setting(3600.0, "index", always=True, gt=0)
    """The most seconds that one audio clip may last."""
    measure: bool = setting(False, "index")
    """Add the column `media_info`, with each picture's size, format, bytes, sharpness, blankness and orientation."""

    def __post_init__(self) -> None:
        _parse_colour(self.background)

    @property
    def background_rgb(self) -> tuple[int, ...]:
        return _parse_colour(self.background)


def _parse_colour(text: str) -> tuple[int, ...]:
    from PIL import ImageColor

    try:
        return ImageColor.getrgb(text)[:3]
    except ValueError:
        raise ConfigError(
            f"media.background must be a colour such as white or '#808080' (in quotes), not {text!r}."
        ) from None
