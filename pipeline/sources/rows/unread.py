"""Finds what looks like media in a row and was not read, so that the row is not asked without it."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.config.names import walk_fields
from pipeline.errors import RowError
from pipeline.media.containers import SETTINGS, Opened
from pipeline.sources import cells, roles
from pipeline.sources.base import Reader
from pipeline.sources.roles import Group

_MAY_HOLD_MEDIA = re.compile(r"string|binary|uint8|pixel|(list<.*){3}")  # in a column's name and Arrow type
_UNSUPPORTED_STARTS = {
    "a PDF": re.compile(rb"%PDF-\d|JVBERi0|data:application/pdf"),
    "a video": re.compile(rb"\0\0\0.ftyp|AAAA.GZ0eX|\x1aE\xdf\xa3|RIFF....AVI |data:video/", re.DOTALL),
}
# A data URI, base64 that is no hexadecimal hash, or either of those or bytes as Python prints them.
_MAY_BE_INLINE = re.compile(r"""data:|(?![0-9a-f]{24})[\w+/-]{24}|\[?b?['"]|\{['"]bytes""", re.ASCII)
_SHORTEST_FILE = 24  # bytes
_SMALLEST_SIDE = 4
_FEWEST_FLAT_VALUES = 32 * 32 * 3  # above the length of most quantised embeddings
_WAY_OUT = "list the columns to read in input.media, which may be [] for none"


class Unread:
    def __init__(self, reader: Reader) -> None:
        self._evidence, self._opened = reader.roles.evidence, reader.opened
        declared = reader.empty_columns()
        fields = () if declared is None else declared.schema
        self._tensors = {field.name for field in fields if _is_picture_shape(getattr(field.type, "shape", ()))}
        self._numeric = {field.name for field in fields if not _MAY_HOLD_MEDIA.search(f"{field.name} {field.type}")}
        self._watched = functools.lru_cache(256)(self._watch)
        self._links_count = functools.lru_cache(4096)(self._count_links)

    def check(self, values: Mapping[str, Any], sources: Group | None, asked: str | None, read: Sequence[Any]) -> None:
        """`sources` names the row's media fields, `asked` its conversation, and `read` is all that they gave."""
        for column, links in self._watched(tuple(values), asked, sources):
            try:
                cell = values[column]
            except RowError:  # a value that Python cannot hold, such as a date in the year 20000
                continue
            # Nearly every cell ends here, so this stays cheap.
            if cell is None or (type(cell) is str and not links and not _MAY_BE_INLINE.match(cell)):
                continue
            if type(cell) in (int, float) or (column in (sources or ()) and _is_one_file(cell)):
                continue
            for name, value in walk_fields(column, cell):
                if isinstance(value, str | bytes):
                    _check_value(name, value, self._links_count(name, sources), read, self._opened)
                elif isinstance(value, list) or hasattr(value, "shape"):
                    refuse_pixels(name, value)

    def _watch(self, columns: Group, asked: str | None, sources: Group | None) -> list[tuple[str, bool]]:
        if tensors := [name for name in columns if name in self._tensors]:
            raise _pixels(tensors[0])
        watched = (name for name in columns if name not in self._numeric and name != asked)
        return [(name, self._count_links(name, sources)) for name in watched]

    def _count_links(self, name: str, sources: Group | None) -> bool:
        """Whether a path or URL here is media of its own, and not a note of where the row or its media came from."""
        parent, _, leaf = name.rpartition(".")
        if self._evidence.get(name) == roles.OTHER and not (roles.media_rank(leaf) or roles.unsupported_column(leaf)):
            return False  # in a column of ordinary text, a cell that ends like a file's name is still text
        if sources is None:
            return leaf.lower() != "source"
        beside = [source for source in sources if source.rpartition(".")[0] == parent or source == parent]
        ranks = [roles.media_rank(source.rpartition(".")[2]) for source in beside]
        if rank := roles.media_rank(leaf):  # `image_2` beside `image`, or `audio` beside any picture
            if parent in sources:  # a cell that is read as one file
                return any(letter.isdigit() for letter in leaf.replace("64", "")) or leaf in ("image", "audio")
            kinds = {other[0] if other else "image" for other in ranks}
            return bool(beside) and (rank in ranks or rank[0] not in kinds)
        if roles.unsupported_column(leaf):
            return bool(beside)
        # A column that starts late, beside others that were chosen only for how their cells end.
        by_ending = (
            self._evidence.get(source) == roles.FILE and not other and not roles.is_general(source)
            for source, other in zip(beside, ranks, strict=True)
        )
        return not parent and name not in self._evidence and any(by_ending)


def _is_one_file(cell: Any) -> bool:
    return isinstance(cell, str | bytes) or (isinstance(cell, dict) and cell.keys() <= {"bytes", "path"})


def _check_value(name: str, value: str | bytes, links: bool, read: Sequence[Any], opened: Opened) -> None:
    may_be_file = len(value) >= _SHORTEST_FILE and (isinstance(value, bytes) or _MAY_BE_INLINE.match(value))
    if not (links or may_be_file) or value in read:
        return
    leaf = name.rpartition(".")[2]
    sign = roles.sign_of(value, leaf, opened)
    start = value[:32].encode("ascii", "replace") if isinstance(value, str) else value
    unsupported = next((what for what, pattern in _UNSUPPORTED_STARTS.items() if pattern.match(start)), None)
    if links and sign in (roles.URL, roles.UNSUPPORTED):
        unsupported = roles.unsupported_file(str(value)) or roles.unsupported_column(leaf)
    if unsupported and not (opened and sign == roles.EMBEDDED):
        kind = roles.KIND_CALLED.get(unsupported)
        unless = f" unless {SETTINGS[kind]} is set" if kind and kind not in opened else ""
        message = f"its {name} holds {unsupported}, which is not supported{unless}: {_WAY_OUT}"
        raise RowError("unsupported_media", message)
    is_link = links and (sign == roles.FILE or (sign == roles.URL and roles.media_rank(leaf)))
    if (is_link or sign == roles.EMBEDDED) and not all(item in read for item in cells.references(value)):
        raise RowError("unread_media", f"its {name} holds an image or clip that was not read: {_WAY_OUT}")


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
