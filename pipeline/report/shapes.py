"""A row's boxes and points, as outlines on its upright picture."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np

from pipeline.config.coordinates import Coordinates
from pipeline.records import MediaInfo
from pipeline.tasks.coordinates import Shape, map_shapes, moved, upright_to_frame
from pipeline.tasks.task import Settings

_COLOURS = ("#ff1f8f", "#00e5ff", "#ffd600", "#39ff14")  # one for each task


@dataclass(frozen=True)
class Drawn:
    kind: str  # "box" or "point"
    outline: str  # an SVG path
    colour: str
    label: str


def shapes_of(tasks: Mapping[str, Settings], row: Mapping[str, Any], media: Sequence[MediaInfo]) -> list[Drawn]:
    drawn = []
    for name, colour in zip([name for name in tasks if "coordinates" in tasks[name]], cycle(_COLOURS)):
        coordinates = Coordinates(**tasks[name]["coordinates"])
        shapes: list[Shape] = []
        map_shapes(row[name], coordinates, shapes.append)
        for shape in filter(lambda shape: np.isfinite(shape).all(), shapes):
            upright = moved(shape, np.linalg.inv(upright_to_frame(coordinates, media[0], row))[:2].ravel().tolist())
            (left, top), (right, bottom) = upright[:2], upright[-2:]
            outline = f"M{left} {top}H{right}V{bottom}H{left}Z"
            drawn.append(Drawn("box" if len(shape) == 4 else "point", outline, colour, f"{name}: {shape}"))
    return drawn
