"""What `media.measure` finds out about each picture or clip."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from pipeline.records import MediaInfo

# The column that a scan has with `media.measure`, with an item for each of the row's `media`.
MEDIA_INFO = pa.field(
    "media_info",
    pa.list_(
        pa.struct(
            [
                ("width", pa.int64()),
                ("height", pa.int64()),
                ("format", pa.string()),
                ("bytes", pa.int64()),
                ("sharpness", pa.float64()),
                ("blankness", pa.float64()),
                ("orientation", pa.int64()),
            ]
        )
    ),
)


@dataclass(frozen=True)
class Measured(MediaInfo):
    format: str | None = None
    bytes: int | None = None  # of the file
    sharpness: float | None = None
    blankness: float | None = None
    orientation: int | None = None  # the file's EXIF tag, which the width and height already allow for


def measures_of(info: MediaInfo) -> dict[str, Any]:
    """An item of MEDIA_INFO."""
    return vars(info) if info.kind == "image" else vars(info) | {"width": None, "height": None}
