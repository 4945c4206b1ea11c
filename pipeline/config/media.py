"""The `media` section of a job."""

from dataclasses import dataclass

from pipeline.errors import ConfigError


@dataclass(frozen=True)
class MediaConfig:
    background: str = "white"  # what transparent pixels are flattened onto
    max_pixels: int = 200_000_000  # of an image as stored; model.max_pixels is the size it is reduced to
    max_bytes: int = 256 << 20  # of one encoded image or clip
    max_per_row: int = 256
    max_seconds: float = 3600.0  # of one clip

    def __post_init__(self) -> None:
        for name in ("max_pixels", "max_bytes", "max_per_row", "max_seconds"):
            if getattr(self, name) <= 0:
                raise ConfigError(f"media.{name} must be above 0.")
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
