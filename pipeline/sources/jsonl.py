"""JSON Lines, JSON arrays, and objects that follow one another over several lines each."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from pipeline.errors import RowError
from pipeline.sources.base import Damage
from pipeline.sources.formats import suffix_of
from pipeline.sources.linewise import LineReader
from pipeline.sources.roles import is_familiar
from pipeline.sources.text import BLANK, NOT_UNICODE, Lines, is_unicode, open_lines

_CHUNK = 1 << 16
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_GAP = re.compile(f"[{BLANK},`]*")
_PREAMBLE = re.compile(rf"(?:[{BLANK}]*(?://|#|```)[^\r\n]*)*[{BLANK}]*")  # comments, or a Markdown fence
_MARK = re.compile(r'["{}\[\]]')
_WORD = re.compile(r'[^\s,"{}\[\]]*')
_WRAPPER = re.compile(r'"(data|rows|records|items|examples|samples)"\s*:\s*(?=\[\s*\{)')


class JsonReader(LineReader):
    def parse(self, raw: str) -> dict[str, Any]:
        value = parse_json(raw.strip(BLANK).removesuffix(","), self.config.max_depth)
        if not isinstance(value, dict):
            raise RowError("bad_row", "it is not a JSON object")
        return value

    def can_jump(self, lines: Lines) -> bool:
        return lines.splittable and self._lead is None

    def cut(self, lines: Lines) -> Iterator[tuple[int, Any]]:
        if "offset" in self.detail or self._lead is None:
            return super().cut(lines)
        return self._cut_values(lines, self._lead)

    @functools.cached_property
    def _lead(self) -> int | None:
        """None for JSON Lines. Otherwise where the rows start, after any comments or object round them."""
        with open_lines(self.uri, self.config.encoding, self.config.max_line_bytes, _CHUNK) as lines:
            whole = lines.read_some(_CHUNK)
        start = _end_of(_PREAMBLE, whole, 0)
        head = whole[start:]
        first, *others = re.split(r"[\r\n]+", head)
        rest = "".join(others).lstrip(BLANK)
        if "\0" in head.rstrip(BLANK)[:512] and not head.startswith(("{", "[")):
            raise Damage("it is not a JSON file")
        if first.rstrip().endswith(("]", "}")) and rest.startswith("{"):
            return None
        if head.startswith("["):
            return start
        if suffix_of(self.source) == "json" and (wrapper := _WRAPPER.search(whole)):
            with contextlib.suppress(RowError):
                keys = parse_json(whole[start : wrapper.end()] + "0}", self.config.max_depth)
                if not any(map(is_familiar, keys)):
                    return wrapper.end()
        return start if head.startswith("{") and rest.startswith('"') else None

    def _cut_values(self, lines: Lines, lead: int) -> Iterator[tuple[int, Any]]:
        scanner = _Scanner(lines)
        if lead:
            scanner.skip_gap()
            scanner.at = lead
        wrapped = scanner.text[:lead].rstrip().endswith(":") and "{" in scanner.text[:lead]
        in_array = False
        while mark := scanner.skip_gap():
            if mark == ("]" if in_array else "["):
                scanner.at += 1
                in_array = not in_array
                if wrapped and not in_array:
                    return
                continue
            line = scanner.line()
            value = scanner.take_value()
            if len(value) > lines.limit:
                yield line, self.too_long()
            else:
                yield line, value if is_unicode(value) else RowError("bad_row", f"it {NOT_UNICODE}")
        if in_array:
            raise Damage("the JSON array is cut short")


class _Scanner:
    """Finds where values end without parsing them, so that a bad value spoils only itself."""

    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self.text = ""
        self.at = 0
        self._line, self._counted = 1, 0

    def line(self) -> int:
        self._line += self.text.count("\n", self._counted, self.at)
        self._counted = self.at
        return self._line

    def skip_gap(self) -> str:
        """The next character that is not a space or comma, or nothing at the end."""
        while True:
            self.at = _end_of(_GAP, self.text, self.at)
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def take_value(self) -> str:
        while (end := self._find_end()) is None:
            if len(self.text) - self.at > self._lines.limit:
                raise Damage(
                    f"the value at line {self.line()} is longer than input.max_line_bytes "
                    f"({self._lines.limit:,}), or is never closed"
                )
            if not self._read_more():
                raise Damage(f"the JSON is cut short, or the value at line {self.line()} is never closed")
        value, self.at = self.text[self.at : end], end
        return value

    def _find_end(self) -> int | None:
        text, at, depth = self.text, self.at, 0
        if text[at] not in '"{[':
            end = max(_end_of(_WORD, text, at), at + 1)
            return end if end < len(text) else None
        while mark := _MARK.search(text, at):
            at = mark.end()
            if mark[0] == '"':
                while (at := text.find('"', at) + 1) and _is_escaped(text, at - 1):
                    pass
                if not at:
                    return None
            else:
                depth += 1 if mark[0] in "{[" else -1
            if depth == 0:
                return at
        return None

    def _read_more(self) -> bool:
        self.line()
        kept = self.text[self.at :]
        more = self._lines.read_some(max(_CHUNK, len(kept)))
        self.text, self.at, self._counted = kept + more, 0, 0
        return bool(more)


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


def _end_of(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at


def _is_escaped(text: str, at: int) -> bool:
    start = at
    while text[start - 1] == "\\":
        start -= 1
    return (at - start) % 2 == 1
