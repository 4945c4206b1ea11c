"""CSV and TSV. Cells stay text as typed."""

import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from pipeline.errors import RowError
from pipeline.io.text import BLANK, NOT_UNICODE, Lines, is_unicode
from pipeline.media.containers import Opened
from pipeline.sources import cells
from pipeline.sources.base import Damage, until_damage
from pipeline.sources.filenames import is_media
from pipeline.sources.formats.linewise import LIST_COLUMNS, LineReader, split_listed
from pipeline.sources.roles import is_familiar, media_rank

_DELIMITERS = ",\t;|"
_QUOTED = re.compile(r'"[^"]*"')
_HEAD_LINES = 40
_HEAD_CHARACTERS = 1 << 20


class DelimitedReader(LineReader):
    delimiters = _DELIMITERS
    _delimiter = ","
    _names: Sequence[str] = ()
    _listed = False  # it has no header, and each line is a file's name and a class

    def begin(self, lines: Lines) -> None:
        csv.field_size_limit(2**31 - 1)  # process-wide; rows are bounded by input.max_line_bytes
        head = _look_ahead(lines)
        if not head.strip(BLANK):
            return
        if "\0" in head.strip(BLANK).partition("\n")[0][:512] or head.startswith("PK\3\4"):
            raise Damage("it is not a text file; export a spreadsheet as CSV")
        if all(len(split_listed(line)) == 2 for line in head.splitlines() if line.strip(BLANK)):
            self._names, self._listed = LIST_COLUMNS, True
            return
        stated = re.match(r'\s*"?sep=(.)"?[,;\t]*[\r\n]', head, re.IGNORECASE)
        self._delimiter, skip = _find_header(head, stated[1] if stated else self.delimiters, bool(stated))
        for _ in range(skip):
            next(lines)
        self._spaced = True
        line, header = next(self.cut(lines), (1, []))
        self._spaced = _is_spaced(re.split(r"\r\n|\r|\n", head)[skip:], self._delimiter)
        if isinstance(header, RowError):
            raise Damage(f"the header at line {line} cannot be read: {header}")
        self._names = [cell.strip(BLANK) for cell in header]
        if _is_data(self._names, self.opened):
            raise Damage(f"line {line} holds data, not column names: add a header such as image,prompt")
        if twice := [name for name, count in Counter(self._names).items() if name and count > 1]:
            raise Damage(f"the header at line {line} names the column {twice[0]!r} twice")

    def cut(self, lines: Lines) -> Iterator[tuple[int, Any]]:
        taken: list[str | None] = []

        empty = BLANK + self._delimiter

        def feed() -> Iterator[str]:
            start = lines.offset
            for line in lines:
                taken.append(line)
                if line is None or lines.offset - start > lines.limit:
                    raise self.too_long()
                yield line

        for line in lines:
            number = lines.number
            row: list[str] | RowError
            if line is None:
                row = self.too_long()
            elif not line.lstrip(empty):
                continue
            elif self._listed:
                row = split_listed(line)
            elif '"' not in line:
                row = line.rstrip("\r\n").split(self._delimiter)
                row = [cell.lstrip(" ") for cell in row] if self._spaced else row
            else:
                taken.clear()
                try:
                    source = itertools.chain([line], feed())
                    row = next(
                        csv.reader(source, delimiter=self._delimiter, strict=True, skipinitialspace=self._spaced)
                    )
                except (csv.Error, RowError) as error:
                    lines.push_back(taken)  # a stray quote spoils its own line and no other
                    row = self._read_misquoted(line, error)
            if isinstance(row, RowError):
                yield number, row
            elif not all(map(is_unicode, row)):
                yield number, RowError("bad_row", f"it {NOT_UNICODE}")
            elif any(cell.strip(BLANK) for cell in row):
                yield number, row

    def parse(self, raw: list[str]) -> dict[str, Any]:
        if any(cell.strip(BLANK) for cell in raw[len(self._names) :]):
            raise RowError(
                "bad_row",
                f"it has {len(raw)} cells but the header has {len(self._names)}: "
                f"put quotes round text that holds {self._delimiter!r}",
            )
        if lacking := [name for name in self._names[len(raw) :] if media_rank(name)]:
            raise RowError("bad_row", f"it has {len(raw)} cell(s), and ends before the column {lacking[0]!r}")
        pairs = enumerate(zip(self._names, itertools.chain(raw, itertools.repeat("")), strict=False), 1)
        values = {name or f"column_{at}": cell for at, (name, cell) in pairs if name or cell}
        if "index" in values and values.get("image", "").isdecimal():
            values["image"] = self._shared.get(values["image"], values["image"])
        return values

    @functools.cached_property
    def _shared(self) -> dict[str, str]:
        """VLMEvalKit stores a picture once, and other rows hold that row's `index` in its place."""
        wanted = {image for _, image in self._indexed_images() if image.isdecimal()}
        return {index: image for index, image in self._indexed_images() if index in wanted and len(image) > 64}

    def _indexed_images(self) -> Iterator[tuple[str, str]]:
        reader = type(self)(self.uri, self.source, {}, self.config)
        with until_damage(), self.open() as lines:
            reader.begin(lines)
            for _, row in reader.cut(lines):
                values = {} if isinstance(row, RowError) else dict(zip(self._names, row, strict=False))
                yield values.get("index", ""), values.get("image", "")

    def empty_columns(self) -> pa.Table:
        return pa.table({name: pa.array([], pa.string()) for name in self._names if name})

    def _read_misquoted(self, line: str, error: Exception) -> list[str] | RowError:
        if self._delimiter == "\t":  # many TSV writers give quotes no meaning
            return line.rstrip("\r\n").split("\t")
        if isinstance(error, RowError):
            return error
        return RowError("bad_row", 'a quoted cell is not closed properly: write a quote inside one as ""')


class TabReader(DelimitedReader):
    delimiters = "\t,;|"


def _is_data(row: Sequence[str], opened: Opened = ()) -> bool:
    return any(cells.is_url(cell) or is_media(split_listed(cell)[0], opened) for cell in row)


def _is_spaced(lines: list[str], delimiter: str) -> bool:
    """Whether the header and the first row that shows it put a space after each delimiter.

    Empty and quoted cells show nothing. In any other file, spaces belong to their cell.
    """
    unquoted = (_QUOTED.sub("", line).split(delimiter)[1:] for line in lines)
    header, *rows = [[cell for cell in cells if cell] for cells in unquoted] or [[]]
    return bool(header) and all(cell[0] == " " for cell in header + next(filter(None, rows), []))


def _look_ahead(lines: Lines) -> str:
    for line in lines:
        if line is None or line.strip(BLANK + _DELIMITERS):
            lines.push_back([line])
            break
    taken: list[str | None] = []
    start = lines.offset
    filled = 0
    for line in lines:
        taken.append(line)
        filled += bool(line and line.strip(BLANK + _DELIMITERS))
        if (
            line is None
            or filled == _HEAD_LINES
            or len(taken) == 100 * _HEAD_LINES
            or lines.offset - start > _HEAD_CHARACTERS
        ):
            break
    lines.push_back(taken)
    return "".join("?" if line is None else line for line in taken)


def _find_header(head: str, delimiters: str, stated: bool) -> tuple[str, int]:
    """The delimiter, and the number of lines above the header."""
    guesses = []
    for preference, delimiter in enumerate(delimiters):
        reader = csv.reader(io.StringIO(head, newline=""), delimiter=delimiter)
        rows, above = [], 0
        for row in reader:
            if any(cell.strip(BLANK) for cell in row):
                rows.append((above, row))
            above = reader.line_num
        if rows := rows[stated:]:
            at = _header_index([row for _, row in rows])
            above, header = rows[at]
            even = sum(len(row) == len(header) for _, row in rows[at:]) / len(rows[at:])
            familiar = any(map(is_familiar, header))
            guesses.append(((familiar, len(header) > 1, even, -at, -preference), delimiter, above))
    return max(guesses)[1:] if guesses else (delimiters[0], 0)


def _header_index(rows: list[list[str]]) -> int:
    """Titles above a header fill fewer cells than it does, and than the rows below."""
    filled = [sum(bool(cell.strip(BLANK)) for cell in row) for row in rows]
    if len(rows[0]) > 2 and not rows[0][0] and filled[0] == len(rows[0]) - 1:
        filled[0] += 1  # pandas gives its index no name
    holds_files = [_is_data(row) or any(map(cells.is_inline_media, row)) for row in rows]
    familiar = [0 if files else sum(map(is_familiar, row)) for row, files in zip(rows, holds_files, strict=True)]
    for at in range(min(len(rows), 10)):
        below = filled[at + 1 :]
        # A title can be a familiar word too, such as "Photos".
        is_title = filled[at] == 1 and below and below[0] > 1 and familiar[at + 1]
        # Under a row as full, familiar words are cells of data, unless files start below them or they are all it has.
        as_full = sum(count >= filled[at] for count in filled[:at])
        starts_files = any(holds_files[at + 1 :]) and not any(holds_files[:at])
        stands_out = starts_files or (familiar[at] == filled[at] and as_full == 1)
        may_tie = (familiar[at] > 1 or filled[at] == 1) and stands_out
        if familiar[at] and not is_title and max(filled[:at], default=0) < filled[at] + may_tie:
            return at
    width = Counter(map(len, rows)).most_common(1)[0][0]
    wide = (at for at, row in enumerate(rows[:10]) if len(row) >= width and filled[at] >= min(2, width))
    return next(wide, 0)
