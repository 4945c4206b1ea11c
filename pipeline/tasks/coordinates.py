"""Boxes and points in a JSON answer, from the model's units to the pixels of each row's own picture.

Answers are stored as the model wrote them, since copies of other sizes and orientations share them. Each row's request
holds the transform instead, which is applied when the columns are made.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.config.coordinates import Coordinates
from pipeline.errors import RowError, require
from pipeline.models.base import Family
from pipeline.records import MediaInfo

Node = dict[str, Any]  # of a normalised schema
Shape = list[float]  # a point's x and y, or a box's left, top, right and bottom

_NUMBERS = {"integer", "number"}
# By EXIF orientation, the axes of the stored picture that run against those of the upright one.
_MIRRORED = {2: (1, 0), 3: (1, 1), 4: (0, 1), 6: (0, 1), 7: (1, 1), 8: (1, 0)}
_SWAP = [1, 0, 2]


def with_pixel_types(schema: Node, coordinates: Coordinates, setting: str = "coordinates") -> Node:
    """Changes the schema to allow fractions of a pixel. Raises ConfigError unless each path leads to its shapes."""
    for kind, size in (("boxes", 4), ("points", 2)):
        for path in getattr(coordinates, kind):
            found = list(_nodes_at(schema, _names(path)))
            require(bool(found), f"{setting}.{kind} names {path!r}, which is not in the task's schema.")
            for node in found:
                items = _items(node)
                most = node.get("maxItems", len(items) if node.get("items") is False else None)
                require(
                    _holds_numbers(node) and node.get("minItems") == most == size,
                    f"{setting}.{kind} names {path!r}, which must be an array of numbers "
                    f"with {size} as its minItems and its maxItems.",
                )
                for item in items:
                    item.clear()
                    item["type"] = "number"
    return schema


def transform_of(
    coordinates: Coordinates, family: Family, row: Mapping[str, Any]
) -> tuple[tuple[int, int], list[float]]:
    """For a scanned row: what the model writes for its far corner, and the top two rows of a matrix to its pixels."""
    if len(media := row["media"]) != 1 or media[0]["kind"] != "image":
        held = f"{len(media)} media" if len(media) != 1 else media[0]["kind"]
        code = "unsupported_media" if media else "no_media"
        raise RowError(code, f"A task with coordinates takes exactly one picture, and the row holds {held}.")
    info, edge = MediaInfo(**media[0]), coordinates.units.removeprefix("0-")
    corner = family.input_size(info) if edge == "input" else (int(edge), int(edge))
    matrix = np.diag([info.width / corner[0], info.height / corner[1], 1])
    if coordinates.order == "yx":
        matrix = matrix[:, _SWAP]
    return corner, (upright_to_frame(coordinates, info, row) @ matrix)[:2].ravel().tolist()


def upright_to_frame(coordinates: Coordinates, info: MediaInfo, row: Mapping[str, Any]) -> np.ndarray:
    """A 3 by 3 matrix, for a scanned row or an output row."""
    orientation = row["media_info"][0]["orientation"] if coordinates.frame == "stored" else 1
    matrix, sides = np.eye(3), (info.width, info.height)
    if orientation >= 5:
        matrix, sides = matrix[_SWAP], sides[::-1]
    for axis in np.flatnonzero(_MIRRORED.get(orientation, ())):
        matrix[axis] *= -1
        matrix[axis, 2] = sides[axis]
    return matrix


def moved(shape: Shape, transform: Sequence[float]) -> Shape:
    a, b, c, d, e, f = transform
    corners = list(zip(shape[::2], shape[1::2], strict=True))
    xs, ys = sorted(a * x + b * y + c for x, y in corners), sorted(d * x + e * y + f for x, y in corners)
    return [round(value, 2) for corner in zip(xs, ys, strict=True) for value in corner]


def map_shapes(answer: Any, coordinates: Coordinates, change: Callable[[Shape], object]) -> Any:
    """The answer, with each of its boxes and points changed."""

    def visit(value: Any, names: tuple[str, ...]) -> Any:
        if isinstance(value, list):
            is_shape = not names and value and isinstance(value[0], int | float)
            return change(value) if is_shape else [visit(item, names) for item in value]
        if isinstance(value, dict) and names and names[0] in value:
            return value | {names[0]: visit(value[names[0]], names[1:])}
        return value

    for names in dict.fromkeys(map(_names, (*coordinates.boxes, *coordinates.points))):
        answer = visit(answer, names)
    return answer


def _names(path: str) -> tuple[str, ...]:
    return tuple(filter(None, path.split(".")))


def _nodes_at(node: Node, names: tuple[str, ...]) -> Iterator[Node]:
    """A path passes through lists and alternatives."""
    if "anyOf" in node or (_items(node) and not _holds_numbers(node)):
        for inner in node.get("anyOf") or _items(node):
            yield from _nodes_at(inner, names)
    elif not names and node["type"] != "null":
        yield node
    elif names and names[0] in node.get("properties", ()):
        yield from _nodes_at(node["properties"][names[0]], names[1:])


def _items(node: Node) -> list[Node]:
    return [item for item in (*node.get("prefixItems", ()), node.get("items")) if item]


def _holds_numbers(node: Node) -> bool:
    return bool(items := _items(node)) and all(str(item.get("type")) in _NUMBERS for item in items)
