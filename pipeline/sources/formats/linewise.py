"""What the line-based formats share: they are cut into pieces, and read, by counting rows."""

import itertools
import re
from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from pipeline.errors import RowError
from pipeline.io import storage
from pipeline.io.text import BLANK, NOT_UNICODE, Lines, is_unicode, open_lines
from pipeline.media.containers import SETTINGS
from pipeline.sources import base
from pipeline.sources.base import Reader, Record
from pipeline.sources.filenames import is_media

LIST_COLUMNS = ("path", "label")

_MOST_COUNTED_PIECES = 32
_SAMPLE_ROWS = 16
_LABELLED = re.compile(r"(.*\.\w+)[ \t]+(-?\d+(?:[ \t]+-?\d+)*)")


class LineReader(Reader):
    def begin(self, lines: Lines) -> None:
        """Read what comes before the first row."""

    def cut(self, lines: Lines) -> Iterator[tuple[int, Any]]:
        """Each row's first line number and unparsed form, reading no further than the row."""
        for line in lines:
            if line is None:
                yield lines.number, self.too_long()
            elif line.strip(BLANK):
                yield lines.number, line if is_unicode(line) else RowError("bad_row", f"it {NOT_UNICODE}")

    @abstractmethod
    def parse(self, raw: Any) -> dict[str, Any]: ...

    def open(self, buffer: int = 8 << 20) -> AbstractContextManager[Lines]:
        return open_lines(self.uri, self.config.encoding, self.config.max_line_bytes, buffer)

    def too_long(self) -> RowError:
        return RowError("too_large", f"it is longer than input.max_line_bytes ({self.config.max_line_bytes:,})")

    def records(self, places: Sequence[int] | None = None) -> Generator[Record, None, None]:
        wanted = None if places is None else set(places)
        with self.open() as lines:
            self.begin(lines)
            start, skip = self.detail.get("start", 0), 0
            if "offset" not in self.detail:
                skip = start
            elif start:
                lines.jump(self.detail["offset"], self.detail["line"])
            rows = itertools.islice(self.cut(lines), skip, skip + self.detail["rows"] if self.detail else None)
            for row, (line, raw) in enumerate(rows, start):
                if wanted is not None and row not in wanted:
                    continue
                try:
                    values = raw if isinstance(raw, RowError) else self.parse(raw)
                except RowError as error:
                    values = error
                yield self.make_record(row, values, f"line {line}")
                if places and row == places[-1]:
                    return

    def split(self) -> list[dict[str, int]]:
        with self.open() as lines:
            self.begin(lines)
            if not self.can_jump(lines):
                return self._split_by_count(sum(1 for _ in self.cut(lines)))
            pieces = [{"start": 0, "rows": 0, "offset": lines.offset, "line": lines.number, "size": 0}]
            size = storage.describe(self.uri).size
            for row, _ in enumerate(self.cut(lines), 1):
                if row == _SAMPLE_ROWS and size <= base.SHARD_BYTES and row * size < lines.offset * base.SHARD_ROWS / 8:
                    return []  # by its first rows, it is far from needing a split
                piece = pieces[-1]
                piece.update(rows=row - piece["start"], size=lines.offset - piece["offset"])
                if piece["rows"] >= base.SHARD_ROWS or piece["size"] >= base.SHARD_BYTES:
                    pieces.append({"start": row, "rows": 0, "offset": lines.offset, "line": lines.number})
        return [piece for piece in pieces if piece["rows"]]

    def can_jump(self, lines: Lines) -> bool:
        return lines.splittable

    def _split_by_count(self, rows: int) -> list[dict[str, int]]:
        """Each of these pieces reads past all that come before it, so they are kept few."""
        step = max(base.SHARD_ROWS, -(-rows // _MOST_COUNTED_PIECES))
        size = storage.describe(self.uri).size
        counts = {start: min(step, rows - start) for start in range(0, rows, step)}
        return [{"start": start, "rows": count, "size": size * count // rows} for start, count in counts.items()]


class ListReader(LineReader):
    """One image's path or URL on each line, and perhaps its class."""

    def parse(self, raw: str) -> dict[str, Any]:
        return dict(zip(LIST_COLUMNS, split_listed(raw), strict=False))

    def cut(self, lines: Lines) -> Iterator[tuple[int, Any]]:
        return (row for row in super().cut(lines) if not str(row[1]).lstrip().startswith("#"))

    def find_evidence(self) -> dict[str, str]:
        return {"path": "file"}


def split_listed(line: str) -> list[str]:
    """A file's name, and the class numbers after it if it has any."""
    labelled = _LABELLED.fullmatch(text := line.strip(BLANK))
    return list(labelled.groups()) if labelled and is_media(labelled[1], SETTINGS) else [text]
