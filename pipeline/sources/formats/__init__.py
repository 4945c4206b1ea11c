"""One file for each input format. This is their table, and how a file's format is recognised."""

from __future__ import annotations

import contextlib
import importlib
import re
from typing import TYPE_CHECKING

from pipeline.io import storage
from pipeline.io.text import BLANK, decompress, encoding_of
from pipeline.media.containers import Opened, container_of_bytes
from pipeline.media.sniff import kind_of_bytes
from pipeline.sources.filenames import suffix_of

if TYPE_CHECKING:
    from pipeline.sources.base import Reader

# Each format's module, reader and file name endings.
FORMATS = {
    "parquet": ("parquet", "ParquetReader", ("parquet", "parq", "pq")),
    "webdataset": ("webdataset", "TarReader", ("tar", "tgz", "tbz2", "txz")),
    "jsonl": ("jsonl", "JsonReader", ("jsonl", "ndjson", "jsonlines")),
    "json": ("jsonl", "JsonReader", ("json",)),
    "csv": ("delimited", "DelimitedReader", ("csv",)),
    "tsv": ("delimited", "TabReader", ("tsv", "tab")),
    "arrow": ("arrow", "ArrowReader", ("arrow", "arrows", "feather", "ipc")),
    "lance": (".lakes.lance", "LanceReader", ()),
    "zip": ("zipped", "ZipReader", ("zip",)),
    "folder": ("folder", "FolderReader", ()),
    "list": ("linewise", "ListReader", ()),
}
LAKES = ("delta", "iceberg", "lance")  # folders whose log says which of their files, and which rows, are the table


def reader_class(name: str) -> type[Reader]:
    module, reader, _ = FORMATS[name]
    return getattr(importlib.import_module(f".{module}", __name__), reader)


def format_of_name(name: str) -> str | None:
    suffix = suffix_of(name)
    return next((kind for kind, (_, _, suffixes) in FORMATS.items() if suffix in suffixes), None)


def format_of_contents(uri: str, opened: Opened = ()) -> str | None:
    head = b""
    with contextlib.suppress(EOFError), storage.open_file(uri, 1 << 16) as file:
        head = decompress(file).read(1024)
    if head.startswith(b"PAR1"):
        return "parquet"
    if head[257:262] == b"ustar":
        return "webdataset"
    if kind_of_bytes(head) or container_of_bytes(head, opened):
        return "folder"
    text = head.decode(encoding_of(head), "ignore").lstrip(BLANK)
    return "jsonl" if re.match(r'\{\s*"|\[\s*\{', text) else None
