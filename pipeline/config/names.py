"""Match the names that people give to columns."""

import difflib
import functools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pipeline.errors import ConfigError


@functools.lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """`Image URL`, `image-url` and `imageUrl` are all `imageurl`."""
    return re.sub(r"[\W_]+", "", name).casefold()


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column of this name, or else the only one that differs in case, spaces and punctuation."""
    if name in columns:
        return name
    alike = [column for column in columns if plain_name(column) == plain_name(name)]
    return alike[0] if len(alike) == 1 else None


def column_of(field: str, columns: Collection[str]) -> str | None:
    """The column that is this field, or that holds it: `data` for `data.image`."""
    return find_column(field, columns) or find_column(field.partition(".")[0], columns)


def read_field(value: Any, field: str) -> Any:
    """The value under a dotted name, or None. A list on the way gives a list."""
    if isinstance(value, list):
        return [read_field(item, field) for item in value]
    if not isinstance(value, Mapping) or (key := column_of(field, value)) is None:
        return None
    return value[key] if find_column(field, value) else read_field(value[key], field.partition(".")[2])


def walk_fields(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The value and all that lies inside it, each with its dotted name. Lists of numbers are not entered."""
    yield name, value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from walk_fields(f"{name}.{key}", item)
    elif isinstance(value, list) and value and not isinstance(value[0], int | float):
        for item in value:
            yield from walk_fields(name, item)


def require_column(name: str, columns: Collection[str], setting: str, source: str) -> None:
    if find_column(name, columns) is None:
        near = difflib.get_close_matches(name, list(columns), 1)
        advice = f"did you mean {near[0]!r}?" if near else f"it has {', '.join(list(columns)[:30])}."
        raise ConfigError(f"{setting} names the column {name!r}, which {source} does not have: {advice}")


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts `2` before `10`."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]{1,30})", name))]
