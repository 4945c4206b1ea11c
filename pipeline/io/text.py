"""Text files as people save them: compressed or not, in any Unicode encoding, with any line ending."""

import bz2
import codecs
import contextlib
import gzip
import io
import json
import lzma
import re
from collections.abc import Iterator
from typing import BinaryIO, cast

from pipeline.io import storage

_SURROGATE = re.compile("[\ud800-\udfff]")

NOT_UNICODE = "is not valid Unicode: save the file as UTF-8, or set input.encoding (such as cp1252)"
BLANK = " \t\r\n\0\x1a\xa0\ufeff"
EMPTY_ROW = BLANK + ',;|"'  # all that a row of empty cells is made of
# A spreadsheet can save up to 1,048,576 empty rows. Each line that holds something allows ten more.
MOST_BLANK_LINES = 1_100_000
_FILLED = re.compile(f"[^{EMPTY_ROW}]")

# Undecodable bytes become one lone surrogate, so that they spoil their own row and no other.
codecs.register_error("mmpipe.mark", lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


def encoding_of(head: bytes, stated: str | None = None) -> str:
    """The codec for text that starts with these bytes. `stated` is for text that is not plainly Unicode."""
    found = json.detect_encoding(head[:4] if any(head[:4]) else b"")  # NUL padding says nothing
    stated = codecs.lookup(stated or "utf-8").name
    return stated if found == "utf-8" or {found, stated} == {"utf-16-le", "utf-16-be"} else found


def is_unicode(text: str) -> bool:
    return text.isascii() or not _SURROGATE.search(text)


def printable(text: str) -> str:
    """Text that Arrow can store, such as a file name in a legacy encoding."""
    return text if is_unicode(text) else text.encode("utf-8", "backslashreplace").decode()


def decompress(file: BinaryIO) -> BinaryIO:
    """A stream of the file's contents, or the file itself if it is not compressed."""
    head = file.read(10)
    file.seek(0)
    if head.startswith(b"\x1f\x8b"):
        return cast(BinaryIO, gzip.GzipFile(fileobj=file))
    if re.match(rb"BZh\d(1AY&SY|\x17rE8P)", head):
        return cast(BinaryIO, bz2.BZ2File(file))
    if head.startswith(b"\xfd7zXZ\0"):
        return cast(BinaryIO, lzma.LZMAFile(file))
    if head.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow as pa

        return cast(BinaryIO, io.BufferedReader(pa.CompressedInputStream(file, "zstd")))
    return file


class _TooBlank(OSError):
    """With no errno, this counts as damage."""


class Lines:
    """Lines with their endings. One over the limit is skipped in bounded memory, and comes as None."""

    def __init__(self, file: BinaryIO, encoding: str | None, limit: int) -> None:
        stream = decompress(file)
        head = cast(io.BufferedReader, stream).peek(4)
        encoding = encoding_of(head, encoding)
        self.offset = 3 if head.startswith(codecs.BOM_UTF8) else 0
        is_utf8 = encoding == "utf-8" or self.offset > 0
        self.number = 0  # of the last line given out
        self.limit = limit
        self.splittable = stream is file and is_utf8  # only then is `offset` true
        self._text = io.TextIOWrapper(stream, encoding, "surrogateescape" if is_utf8 else "mmpipe.mark", newline="")
        self._returned: list[tuple[str | None, int]] = []
        self._last_size = 0
        self._fault: Exception | None = None
        self._blanks_left = MOST_BLANK_LINES

    def __iter__(self) -> "Lines":
        return self

    def __next__(self) -> str | None:
        line, size = self._returned.pop() if self._returned else self._read_line()
        self.number += 1
        self.offset += size
        self._last_size = size
        return line

    def push_back(self, lines: list[str | None]) -> None:
        """Return the lines that were read last. Only the final one may be None."""
        for line in reversed(lines):
            size = self._last_size if line is None else _size(line)
            self._returned.append((line, size))
            self.number -= 1
            self.offset -= size

    def jump(self, offset: int, number: int) -> None:
        self._text.seek(offset)
        self._returned.clear()
        self.offset, self.number = offset, number

    def read_some(self, count: int) -> str:
        """The next characters, for formats that are not made of lines. Not to be mixed with lines."""
        if self._fault:
            raise self._fault
        parts = []
        try:
            while count > 0 and (part := self._text.read(min(count, 4096))):
                parts.append(part)
                count -= len(part)
                self._count(part, part.count("\n") or part.count("\r"))
        except (EOFError, _TooBlank) as error:  # what came before the cut in a compressed file is good
            self._fault = error
        return "".join(parts) if parts or not self._fault else self.read_some(count)

    def _read_line(self) -> tuple[str | None, int]:
        line = self._text.readline(self.limit + 2)
        if not line:
            raise StopIteration
        self._count(line, 1)
        size = _size(line)
        if size <= self.limit:
            return line, size
        while line and line[-1] not in "\r\n":
            line = self._text.readline(1 << 20)
            size += _size(line)
        return None, size

    def _count(self, text: str, lines: int) -> None:
        self._blanks_left += 10 if _FILLED.search(text) else -lines
        if self._blanks_left < 0:
            raise _TooBlank(f"it has over {MOST_BLANK_LINES:,} blank lines, and is not read further")


def _size(line: str) -> int:
    return len(line) if line.isascii() else len(line.encode("utf-8", "replace"))


@contextlib.contextmanager
def open_lines(uri: str, encoding: str | None, limit: int, buffer: int = 8 << 20) -> Iterator[Lines]:
    with storage.open_file(uri, buffer) as file:
        yield Lines(file, encoding, limit)
