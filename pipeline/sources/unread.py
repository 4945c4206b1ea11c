"""Finds what looks like media in a row and was not read, so that the row is not asked without it."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pipeline.errors import RowError
from pipeline.sources import cells, roles
from pipeline.sources.base import Reader, Record
from pipeline.sources.conversations import Request
from pipeline.sources.names import walk_fields

_MAY_HOLD_MEDIA = re.compile(r"string|binary|uint8|pixel|(list<.*){3}")  # in a column's name and Arrow type
_FOREIGN_STARTS = (
    (re.compile(rb"%PDF-|JVBERi0|data:application/pdf"), "a PDF"),
    (re.compile(rb"\0\0\0.ftyp|AAAA.GZ0eX|\x1aE\xdf\xa3|RIFF....AVI |data:video/", re.DOTALL), "video"),
)
_SHORTEST_FILE = 24  # bytes
_SMALLEST_SIDE = 4
_FEWEST_FLAT_VALUES = 32 * 32 * 3  # above the length of most quantised embeddings
_WAY_OUT = "list the columns to read in input.media, which may be [] for none"


class Unread:
    def __init__(self, reader: Reader) -> None:
        self._evidence = reader.roles.evidence
        declared = reader.empty_columns()
        fields = () if declared is None else declared.schema
        self._tensors = {field.name for field in fields if _is_picture_shape(getattr(field.type, "shape", ()))}
        self._numeric = {field.name for field in fields if not _MAY_HOLD_MEDIA.search(f"{field.name} {field.type}")}

    def check(self, record: Record, held: Mapping[str, Any], request: Request, read: Sequence[Any]) -> None:
        """`held` is the cells that gave the row its media, and `read` is all that they and its conversation gave."""
        for column in record.values:
            if column in self._tensors:
                raise _pixels(column)
            if column in self._numeric or column == request.column or isinstance(held.get(column), str | bytes):
                continue
            try:
                cell = record.values[column]
            except RowError:  # a value that Python cannot hold, such as a date in the year 20000
                continue
            for name, value in walk_fields(column, cell):
                if isinstance(value, str | bytes):
                    self._check_value(name, value, held if record.blobs is None else {}, read)
                elif isinstance(value, list) or hasattr(value, "shape"):
                    refuse_pixels(name, value)

    def _check_value(self, name: str, value: str | bytes, sources: Collection[str], read: Sequence[Any]) -> None:
        leaf = name.rpartition(".")[2]
        named = roles.media_rank(leaf) or roles.names_foreign(leaf)
        # In a column of ordinary text, a cell that ends like a file's name is still text.
        may_link = isinstance(value, str) and (named or self._evidence.get(name) != roles.OTHER)
        if not value or not (may_link or len(value) >= _SHORTEST_FILE) or value in read:
            return
        sign = roles.sign_of(value, leaf)
        start = value[:32].encode("ascii", "replace") if isinstance(value, str) else value
        foreign = next((what for pattern, what in _FOREIGN_STARTS if pattern.match(start)), None)
        if sign == roles.EMBEDDED:
            if all(item in read for item in cells.references(value)):
                return
            foreign = None
        elif not foreign:
            if not may_link or sign in (None, roles.OTHER) or not self._stands_alone(name, sources, read):
                return
            foreign = None if sign == roles.FILE else roles.foreign_file(str(value)) or roles.names_foreign(leaf)
            if sign == roles.URL and not foreign and not named:
                return
        if foreign:
            raise RowError("unsupported_media", f"its {name} holds {foreign}, which is not supported: {_WAY_OUT}")
        raise RowError("unread_media", f"its {name} holds an image or clip that was not read: {_WAY_OUT}")

    def _stands_alone(self, name: str, sources: Collection[str], read: Sequence[Any]) -> bool:
        """Whether a path or URL is media of its own, and not a note of where the row or its media came from."""
        parent, _, leaf = name.rpartition(".")
        if not read:
            return leaf.lower() != "source"
        beside = [source for source in sources if source.rpartition(".")[0] == parent or source == parent]
        ranks = [roles.media_rank(source.rpartition(".")[2]) for source in beside]
        if rank := roles.media_rank(leaf):  # `image_2` beside `image`, or `audio` beside any picture
            if parent in sources:  # a cell that is read as one file
                return any(letter.isdigit() for letter in leaf.replace("64", "")) or leaf in ("image", "audio")
            kinds = {other[0] if other else "image" for other in ranks}
            return bool(beside) and (rank in ranks or rank[0] not in kinds)
        if roles.names_foreign(leaf):
            return bool(beside)
        # A column that starts late, beside others that were chosen only for how their cells end.
        by_ending = (
            self._evidence.get(source) == roles.FILE and not other and not roles.is_general(source)
            for source, other in zip(beside, ranks, strict=True)
        )
        return not parent and name not in self._evidence and any(by_ending)


def refuse_pixels(name: str, cell: Any) -> None:
    """Raises if the cell is an array of a picture's values."""
    shape, first = [], cell
    while isinstance(first, list) and first:
        shape.append(len(first))
        first = first[0]
    if hasattr(first, "shape"):
        shape += first.shape
    elif not isinstance(first, int | float):
        return
    is_flat = len(shape) == 1 and shape[0] >= _FEWEST_FLAT_VALUES and shape[0] % 3 == 0
    if (
        _is_picture_shape(shape)
        or (math.prod(shape) > _SMALLEST_SIDE**2 and (roles.media_rank(name) or "pixel" in name.lower()))
        or (is_flat and all(type(item) is int and 0 <= item < 256 for item in cell))
    ):
        raise _pixels(name)


def _is_picture_shape(shape: Sequence[int]) -> bool:
    if len(shape) != 3:
        return False
    return any(depth in (1, 3, 4) and min(sides) > _SMALLEST_SIDE for depth, *sides in (shape, shape[::-1]))


def _pixels(name: str) -> RowError:
    advice = "save them as PNG or JPEG bytes, or leave the column out of input.media"
    return RowError("unsupported_media", f"its {name} holds decoded pixels or samples, not a file: {advice}")
