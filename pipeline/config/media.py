"""The `media` section of a job."""

from dataclasses import dataclass

from pipeline.config.fields import setting
from pipeline.errors import ConfigError, require


@dataclass(frozen=True)
class VideoConfig:
    frames: int | None = setting(None, "index", "answers", ge=1)
    """How many evenly spaced frames each row takes, which is 8 unless `fps` is set."""
    fps: float | None = setting(None, "index", "answers", gt=0)
    """How many frames each row takes for each second, in place of `frames`."""
    start: float = setting(0.0, "index", "answers", ge=0)
    """The second of each video at which to begin."""
    end: float | None = setting(None, "index", "answers", gt=0)
    """The second of each video at which to stop."""
    segment_seconds: float | None = setting(None, "index", "answers", ge=0.01)
    """Make a row of each stretch of this many seconds, in place of one row of each video."""

    def __post_init__(self) -> None:
        require(not (self.frames and self.fps), "media.video sets both frames and fps: keep one of them.")
        require(self.end is None or self.end > self.start, "media.video.end must come after media.video.start.")


@dataclass(frozen=True)
class MediaConfig:
    background: str = setting("white", "index", "answers", always=True)
    """The colour that is put behind transparent pixels, as a name or as `'#808080'`."""
    max_pixels: int = setting(200_000_000, "index", always=True, ge=1)
    """An image with more pixels than this is a failed row, whereas `model.max_pixels` scales images down."""
    max_bytes: int = setting(256 << 20, "index", always=True, ge=1)
    """The most bytes that the file of one image, audio clip, document or video may hold."""
    max_per_row: int = setting(256, "index", always=True, ge=1)
    """The most images, audio clips, pages and frames that one row may hold."""
    max_seconds: float = setting(3600.0, "index", always=True, gt=0)
    """The most seconds that one audio clip may last."""
    measure: bool = setting(False, "index")
    """Add the column `media_info`, with each picture's size, format, bytes, sharpness, blankness and orientation."""
    reduce_jpegs: bool = setting(False, "index", "answers")
    """Decode JPEGs of two megapixels or more at a reduced scale, which is faster and gives slightly other pixels."""
    dpi: int = setting(200, "index", "answers", ge=1, le=2400)
    """The resolution that gives a PDF's page its size in pixels, before the model's limits apply."""
    video: VideoConfig | None = setting(None, "index", "answers")  # noqa: RUF009
    """Read MP4, MOV, WebM and MKV files, and give their frames to the model."""
    max_render_seconds: float = setting(30.0, "index", gt=0, le=86400)
    """The most seconds of CPU time that opening a document or video, or drawing one page or frame, may take."""

    def __post_init__(self) -> None:
        _parse_colour(self.background)
        frames = self.video and self.video.frames
        require(
            (frames or 0) <= self.max_per_row, f"media.video.frames is over media.max_per_row ({self.max_per_row})."
        )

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
