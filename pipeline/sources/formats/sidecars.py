"""The text and JSON files that lie beside an image, in a tar or a folder, as columns."""

from typing import Any

from pipeline.config.input import InputConfig
from pipeline.errors import RowError
from pipeline.io.text import NOT_UNICODE, encoding_of, printable
from pipeline.sources.base import Blob
from pipeline.sources.formats.jsonl import parse_json

TEXT_SUFFIXES = ("txt", "text", "caption", "cls", "prompt", "json")


def add_sidecar(values: dict[str, Any], column: str, blob: Blob, config: InputConfig) -> None:
    """Text becomes one column, and a JSON object one column for each key."""
    name = printable(blob.name)
    if blob.size > config.max_line_bytes:
        raise RowError("too_large", f"{name} is longer than input.max_line_bytes ({config.max_line_bytes:,})")
    data = blob.read()
    try:
        text = data.decode(encoding_of(data, config.encoding))
    except UnicodeDecodeError:
        raise RowError("bad_row", f"{name} {NOT_UNICODE}") from None
    if not name.lower().endswith(".json"):
        add_columns(values, {column: text.rstrip("\r\n")}, "txt")
        return
    try:
        parsed = parse_json(text, config.max_depth)
    except RowError as error:
        raise RowError(error.code, f"{name}: {error}") from None
    add_columns(values, parsed if isinstance(parsed, dict) else {column: parsed}, "json")


def add_columns(values: dict[str, Any], more: dict[str, Any], prefix: str) -> None:
    for name, value in more.items():
        while values.setdefault(name, value) is not value and values[name] != value:
            name = f"{prefix}_{name}"
