"""JSON Lines, and JSON whose rows are the values of an array or an object, at any depth."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.errors import ConfigError, RowError
from pipeline.io.text import BLANK, NOT_UNICODE, Lines, is_unicode
from pipeline.sources.base import Damage
from pipeline.sources.filenames import suffix_of
from pipeline.sources.formats import jsonscan
from pipeline.sources.formats.jsonscan import Scanner
from pipeline.sources.formats.jsonshape import find_rows
from pipeline.sources.formats.linewise import LineReader
from pipeline.sources.roles import media_rank

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_PREAMBLE = re.compile(rf"(?:[{BLANK}]*(?://|#|```)[^\r\n]*)*[{BLANK}]*")  # comments, or a Markdown fence


class JsonReader(LineReader):
    def parse(self, raw: str | tuple[str, str]) -> dict[str, Any]:
        key, text = raw if isinstance(raw, tuple) else (None, raw)
        value = parse_json(text.strip(BLANK).removesuffix(","), self.config.max_depth)
        if key is not None:
            fields = value if isinstance(value, dict) else {"value": value}
            return {"json_key" if "key" in fields else "key": key} | fields
        if not isinstance(value, dict):
            raise RowError("bad_row", "it is not a JSON object")
        return value

    def can_jump(self, lines: Lines) -> bool:
        return lines.splittable and self._layout is None

    def cut(self, lines: Lines) -> Iterator[tuple[int, Any]]:
        if "offset" in self.detail or self._layout is None:
            return super().cut(lines)
        return self._cut_values(lines, *self._layout)

    @functools.cached_property
    def _layout(self) -> tuple[int, Sequence[str] | None] | None:
        """None for JSON Lines. Otherwise where the JSON starts, and the path to its rows if they lie inside it."""
        with self.open(1 << 16) as lines:
            whole = lines.read_some(jsonscan.CHUNK)
        start = len(whole) - len(head := _PREAMBLE.sub("", whole, 1))
        first, *others = re.split(r"[\r\n]+", head)
        rest = "".join(others).lstrip(BLANK)
        if "\0" in head.rstrip(BLANK)[:512] and not head.startswith(("{", "[")):
            raise Damage("it is not a JSON file")
        if self.config.rows is not None:
            return start, [step for step in self.config.rows.split(".") if step]
        if first.rstrip().endswith(("]", "}")) and rest.startswith("{"):
            return None
        if head.startswith("{") and suffix_of(self.source) == "json":
            chosen = self.config.format == "json" or suffix_of(self.config.uri) == "json"
            with self.open(1 << 20) as lines:
                if (path := find_rows(_scanner_at(lines, start), self.source, self.config, chosen)) is not None:
                    return start, path
        return (start, None) if head.startswith("[") or (head.startswith("{") and rest.startswith('"')) else None

    def _cut_values(self, lines: Lines, start: int, path: Sequence[str] | None) -> Iterator[tuple[int, Any]]:
        scanner = _scanner_at(lines, start)
        passed: dict[str, None] = {}  # the first keys that were not on the path
        found = False

        def row(key: str | None) -> tuple[int, Any]:
            line, value = scanner.line(), scanner.take_value()
            if len(value) > lines.limit:
                return line, self.too_long()
            if not is_unicode(value):
                return line, RowError("bad_row", f"it {NOT_UNICODE}")
            return line, value if key is None else (key, value)

        def follow(steps: Sequence[str], depth: int) -> Iterator[tuple[int, Any]]:
            nonlocal found
            if scanner.skip_gap() not in ("{", "[") or depth > self.config.max_depth:
                scanner.skip_value(self.config.max_depth)
                return
            found |= not steps
            for key in scanner.enter():
                if not steps:
                    yield row(key)
                elif key is None or key == steps[0]:
                    yield from follow(steps if key is None else steps[1:], depth + 1)
                elif scanner.skip_gap() == '"' and media_rank(key) and self.config.media is None:
                    raise ConfigError(
                        f"{self.source} has the field {key[:40]!r} outside its rows at line {scanner.line()}: "
                        "choose the objects that hold it with input.rows, or leave it out with input.media."
                    )
                else:
                    passed.update({key[:40]: None} if len(passed) < 20 else {})
                    scanner.skip_value(self.config.max_depth)

        while mark := scanner.skip_gap():
            yield from follow(path or (), 0) if path is not None or mark == "[" else [row(None)]
        if path and passed and not found:
            raise ConfigError(
                f"input.rows is {'.'.join(path)!r}, where {self.source} has no list or object: "
                f"its other keys are {', '.join(passed)}."
            )


def _scanner_at(lines: Lines, start: int) -> Scanner:
    scanner = Scanner(lines)
    if start:
        scanner.skip_gap()
        scanner.at = start
    return scanner


def parse_json(text: str, max_depth: int) -> Any:
    too_deep = f"it nests deeper than input.max_depth ({max_depth})"
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        raise RowError("bad_row", f"it is not valid JSON ({reason} at character {error.pos + 1})") from None
    except ValueError:
        raise RowError("bad_row", "it holds a number with thousands of digits") from None
    except RecursionError:
        raise RowError("too_large", too_deep) from None
    if _depth(value) > max_depth:
        raise RowError("too_large", too_deep)
    if "\\" in text and _ESCAPED_SURROGATE.search(text) and not is_unicode(json.dumps(value, ensure_ascii=False)):
        raise RowError("bad_row", "it holds half of a \\u surrogate pair, which is not valid Unicode")
    return value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        for key, value in pairs:
            if value is not mapping[key] and value != mapping[key]:
                raise RowError("bad_row", f"it gives the key {key[:40]!a} two different values")
    return mapping


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, strict=False)


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth
