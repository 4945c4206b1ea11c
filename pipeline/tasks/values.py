"""A row's values as a template sees them: they behave as usual, and print as a reader would write them."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, MappingView
from contextlib import suppress
from datetime import date, time, timedelta
from numbers import Number
from typing import Any, NoReturn
from uuid import UUID

from jinja2 import ChainableUndefined, Undefined

_SELF_PRINTING = (str, Number, date, time, timedelta, UUID)


class Null(ChainableUndefined):
    """Prints as nothing, and passes through `default` and `if`."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return is_null(other)

    def __hash__(self) -> int:
        return hash(None)

    def _not_a_number(self) -> NoReturn:
        raise TypeError("a null is not a number")  # for which the `int` and `float` filters give their defaults

    __int__ = __float__ = _not_a_number


class _NaN(Null):
    """A null too, since pandas writes it for one, but it is still no more or less than any number."""

    __slots__ = ()

    def _false(self, _: object) -> Any:
        return False

    def _itself(self, *_: object) -> Any:
        return self

    __lt__ = __le__ = __gt__ = __ge__ = _false
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __round__ = _itself


_NULL, _NAN = Null(), _NaN()


class Label(int):
    """A class label: its number in a sum or an index, its name in print, and equal to both."""

    name: str

    def __new__(cls, number: int, name: str) -> "Label":
        label = super().__new__(cls, number)
        label.name = name
        return label

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return other in (self.name, int(self))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


class _Bytes(bytes):
    def __str__(self) -> str:
        try:
            return self.decode()
        except UnicodeDecodeError:
            raise ValueError("it prints bytes that are not UTF-8 text") from None


class _AsJson:
    def __repr__(self) -> str:
        return to_json(self, ensure_ascii=False)


class _List(_AsJson, list[Any]):
    pass


class _Tuple(_AsJson, tuple[Any, ...]):
    pass


class _Record(_AsJson, dict[Any, Any]):
    pass


def is_null(value: object) -> bool:
    return value is None or isinstance(value, Null)


def readable(value: Any) -> Any:
    kind = type(value)
    if kind is str:
        return value
    if value is None:
        return _NULL
    if kind is float:
        return _NAN if math.isnan(value) else value
    if kind is dict:
        return _Record({key: readable(item) for key, item in value.items()})
    if kind is tuple:
        return _Tuple(map(readable, value))
    if kind is list or isinstance(value, MappingView):
        return _List(map(readable, value))
    return _Bytes(value) if kind is bytes else value


def spelt_number(value: Any) -> Any:
    """The number or boolean that a text spells, since a CSV file holds only text. All else stays as it is."""
    if isinstance(value, str):
        for read in (int, float, {"true": True, "false": False}.__getitem__):
            with suppress(ValueError, KeyError):
                return readable(read(value.strip().lower()))
    return value


def to_text(value: Any) -> str:
    """Raises ValueError for what has no text but Python's own description of it."""
    value = readable(value)
    if isinstance(value, (*_SELF_PRINTING, _AsJson, _Bytes, Undefined)):
        return str(value)
    if isinstance(value, Iterable) and not isinstance(value, Iterator):
        return str(_List(value))
    raise ValueError(f"it prints {getattr(value, '__name__', type(value).__name__)!r}, which is not a value")


def to_json(value: Any, **options: Any) -> str:
    return json.dumps(_plain(value), **options)


def _plain(value: Any) -> Any:
    if is_null(value):
        return None
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    return value if type(value) in (int, float, bool) else to_text(value)
