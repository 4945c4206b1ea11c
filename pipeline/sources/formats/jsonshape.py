"""Where the rows lie in a JSON file that is one object, when `input.rows` does not say."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from pipeline.config.input import InputConfig
from pipeline.errors import ConfigError
from pipeline.sources import cells, roles
from pipeline.sources.base import Damage
from pipeline.sources.formats.jsonscan import Scanner

Path = tuple[str, ...]

_WRAPPERS = ("data", "rows", "records", "items", "examples", "samples")
_ONE_FILE = {"bytes", "base64", "path", "url", "src"}  # an object of these alone is a cell, and not a row
_SKETCH_DEPTH, _SKETCH_KEYS, _SKETCH_TEXT = 6, 64, 8192


def find_rows(scanner: Scanner, source: str, config: InputConfig, chosen: bool) -> Path | None:
    """The path to the rows, or None if the object is itself a row.

    A file that merely lies in the input's folder, and was not `chosen`, may only describe the pictures beside it.
    """
    top: dict[str, Any] = {}
    try:
        scanner.skip_gap()
        for key in map(str, scanner.enter()):
            is_table = scanner.skip_gap() == "[" and scanner.peek_item() == "{"
            if is_table and key in _WRAPPERS:
                return (key,)
            top[key] = _sketch(scanner, _SKETCH_DEPTH, config.max_depth)
            # `img001` may be the key of a whole row.
            is_row = roles.media_rank(key) and isinstance(top[key], dict) and any(map(_is_role, top[key]))
            if roles.is_familiar(key) and not is_row:
                # `images` is one row's pictures if it can be read as such, and COCO's rows if not.
                first = top[key][0] if is_table and roles.media_rank(key) else None
                return (key,) if first and ("file_name" in first or not first.keys() & set(cells.KEYS)) else None
            if len(top) == _SKETCH_KEYS and _is_keyed(top, config, chosen):
                return ()
        if scanner.skip_gap() == "{":  # one of many
            return None
    except Damage:  # the row's own error will say more
        return None
    paths = list(_search(top, (), config, chosen))
    outside = (top[key] for key in top if all(path and path[0] != key for path in paths))
    if any(roles.sign_of(cell, "") in (roles.FILE, roles.EMBEDDED) for cell in outside):
        return None  # the lists are about this object's own picture
    if len(paths) > 1:
        shown = " and ".join(repr(".".join(path)[:80]) for path in paths[:2])
        raise ConfigError(f"{source} has rows under both {shown}: choose with input.rows.")
    return paths[0] if paths else None


def _is_role(name: str) -> bool:
    return name == "file_name" or roles.is_prompt(name) or roles.media_rank(name) is not None


def _sketch(scanner: Scanner, depth: int, max_depth: int) -> Any:
    """The value that starts here, cut down to the start of each object, list and text."""
    mark = scanner.skip_gap()
    if mark not in ("{", "["):
        with contextlib.suppress(ValueError):
            value = json.loads(scanner.take_value(), strict=False)
            return value[:_SKETCH_TEXT] if isinstance(value, str) else value
        return None
    kept: dict[str | None, Any] = {}
    for key in scanner.enter():
        if depth and key not in kept and len(kept) < _SKETCH_KEYS:
            kept[key] = _sketch(scanner, depth - 1, max_depth)
        else:
            scanner.skip_value(max_depth)
    return kept if mark == "{" else list(kept.values())


def _search(value: Any, path: Path, config: InputConfig, chosen: bool) -> Iterator[Path]:
    if isinstance(value, list):
        if value and isinstance(value[0], dict) and _are_asked(value, config, chosen):
            yield path
    elif isinstance(value, dict) and _is_keyed(value, config, chosen, inner=bool(path)):
        yield path
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _search(item, (*path, key), config, chosen)


def _is_keyed(value: dict[str, Any], config: InputConfig, chosen: bool, inner: bool = False) -> bool:
    """Whether each value is a row: the keys name files, or most values are objects with a field in common."""
    if chosen and value and all(roles.sign_of(key, "path") == roles.FILE for key in value):
        return True
    rows = [row for row in value.values() if isinstance(row, dict)]
    if len(rows) < 2 or 2 * len(rows) <= len(value):
        return False
    alike = set.intersection(*map(set, rows)) - _ONE_FILE
    return bool(alike) and (_are_asked(rows, config, chosen) or (chosen and not inner and len(rows) == len(value)))


def _are_asked(rows: list[dict[str, Any]], config: InputConfig, chosen: bool) -> bool:
    """Whether these have media or prompts, and are more than one row's list of files."""
    evidence = roles.gather_evidence(rows)
    columns = roles.Roles(config.media or None, evidence).among(tuple(rows[0]))
    if not chosen and not set(columns.media) & set(cells.KEYS):
        return False
    return bool(columns.media or columns.texts) and any(row.keys() - _ONE_FILE for row in rows)
