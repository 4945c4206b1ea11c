"""Walk through a JSON file of any size.

Streaming parsers stop for good at one NaN, stray byte or bad value, and give no line numbers.
"""

import contextlib
import json
import re
from collections.abc import Iterator

from pipeline.io.text import BLANK, Lines, printable
from pipeline.sources.base import Damage

CHUNK = 1 << 16
_GAP = re.compile(f"[{BLANK},`]*")
_MARK = re.compile(r'["{}\[\]]')
_WORD = re.compile(r'[^\s,"{}\[\]]*')


class Scanner:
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

    def enter(self) -> Iterator[str | None]:
        """Stops at each value of the object or array that starts here, with its key. The caller takes or skips it."""
        is_object = self.text[self.at] == "{"
        self.at += 1
        while (mark := self.skip_gap()) != ("}" if is_object else "]"):
            if not mark:
                raise Damage(f"the JSON {'object' if is_object else 'array'} is cut short")
            yield self._take_key() if is_object else None
        self.at += 1

    def peek_item(self) -> str:
        """The first character inside the array that starts here."""
        while (at := _end_of(_GAP, self.text, self.at + 1)) == len(self.text):
            if len(self.text) - self.at > self._lines.limit or not self._read_more():
                return ""
        return self.text[at]

    def skip_value(self, depth: int) -> None:
        """Holds little in memory, however large the value is."""
        if (end := self._find_end()) is not None:
            self.at = end
        elif depth > 0 and self.text[self.at] in "{[":
            for _ in self.enter():
                self.skip_value(depth - 1)
        else:
            self.take_value()

    def _take_key(self) -> str:
        line, text = self.line(), self.take_value()
        if text.startswith('"') and self.skip_gap() == ":":
            self.at += 1
            with contextlib.suppress(ValueError):
                if self.skip_gap():
                    return printable(json.loads(text, strict=False))
        raise Damage(f"the JSON object has no valid key and value at line {line}")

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
        more = self._lines.read_some(max(CHUNK, len(kept)))
        self.text, self.at, self._counted = kept + more, 0, 0
        return bool(more)


def _end_of(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at


def _is_escaped(text: str, at: int) -> bool:
    start = at
    while text[start - 1] == "\\":
        start -= 1
    return (at - start) % 2 == 1
