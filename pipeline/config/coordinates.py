"""A task's `coordinates`: which parts of a schema's answer are places in the picture, and how the model writes them."""

from dataclasses import dataclass
from typing import Literal

from pipeline.config.fields import REQUIRED, setting
from pipeline.errors import require


@dataclass(frozen=True)
class Coordinates:
    units: Literal["0-1", "0-100", "0-1000", "input"] = setting(REQUIRED, "output")
    """The range in which the model counts from edge to edge, or `input` for the pixels of the picture as resized."""
    boxes: tuple[str, ...] = setting((), "output")
    """The fields that hold two opposite corners as four numbers, by paths such as `objects.box`, or `.` for all."""
    points: tuple[str, ...] = setting((), "output")
    """The fields that hold a point as two numbers, by the same kind of path."""
    order: Literal["xy", "yx"] = setting("xy", "output")
    """Whether the model writes x or y first. The column always has x first."""
    frame: Literal["upright", "stored"] = setting("upright", "output")
    """Whether the column counts in the upright picture, or in the file's pixels before EXIF orientation turns them."""

    def __post_init__(self) -> None:
        require(bool(self.boxes or self.points), "A task's coordinates must name its boxes, its points or both.")
