"""The `input` and `dedupe` sections of a job."""

import io
from dataclasses import dataclass
from typing import Literal

from pipeline.config.fields import REQUIRED, setting
from pipeline.config.filters import Filter
from pipeline.config.pages import Pages
from pipeline.errors import ConfigError

Format = Literal[
    "parquet", "webdataset", "jsonl", "json", "csv", "tsv", "folder", "zip", "arrow", "delta", "iceberg", "lance"
]


@dataclass(frozen=True)
class InputConfig:
    uri: str = setting(REQUIRED, "output")
    """The input to read: a file, a folder, a pattern, or a .txt file that lists files."""
    format: Format | None = setting(None, "index", always=True)  # noqa: RUF009
    """The input's format, which is detected from the files when it is not set."""
    media: tuple[str, ...] | None = setting(None, "index", always=True)
    """The columns that hold images or audio, which are detected when this is not set."""
    id: str | None = setting(None, "index", always=True)
    """The column whose value names a row in messages."""
    limit: int | None = setting(None, "output", ge=1)
    """Take only this many rows from the start of the input."""
    sample: float | None = setting(None, "index", "output", always=True)
    """Take only this fraction of the rows, chosen at random but the same in every run."""
    seed: int = setting(0, "index", always=True)
    """The seed that decides which rows `sample` takes."""
    filter: str | None = setting(None, "index", "output", always=True)
    """Take only the rows that meet this condition, such as `width >= 512 and lang in ['en', 'de']`."""
    exclude: tuple[str, ...] = setting((), "nothing")
    """Leave out the files whose paths under the input's root match any of these patterns."""
    encoding: str | None = setting(None, "index", always=True)
    """The encoding of text files that are not UTF-8 and have no byte-order mark, such as `cp1252`."""
    base: str | None = setting(None, "index", always=True)
    """The folder where the relative paths in rows start, in place of the folder of the file that holds the row."""
    allow_paths: tuple[str, ...] = setting((), "index", always=True)
    """The folders outside the input's root that paths in rows may point into."""
    allow_hosts: tuple[str, ...] = setting((), "index", always=True)
    """The private hosts or networks that URLs in rows may point at."""
    http_timeout: float = setting(30.0, "nothing", gt=0)
    """How many seconds one attempt to download a row's URL, or each 64 KiB of a shard on a web server, may take."""
    http_per_host: int = setting(8, "nothing", ge=1)
    """How many connections each worker may open to one host."""
    max_line_bytes: int = setting(128 << 20, "index", always=True, ge=1)
    """The most bytes that one line, CSV row, JSON element or sidecar file may hold."""
    max_depth: int = setting(32, "index", always=True, ge=1)
    """How many levels deep JSON may be nested."""
    rows: str | None = setting(None, "index")
    """The dotted path to the rows in a JSON file, or `.` for its top level, which is detected when it is not set."""
    media_optional: bool = setting(False, "index")
    """Send a row to the model even if its media cells are empty and it holds no prompt of its own."""
    pages: str | None = setting(None, "index", "output")
    """Read PDFs and TIFFs as documents: `each` makes a row of each page, and `all` or `1-3,7` one row of those."""

    def __post_init__(self) -> None:
        if self.sample is not None and not 0 < self.sample <= 1:
            raise ConfigError("input.sample is a fraction above 0 and at most 1; input.limit takes a count.")
        if self.filter is not None:
            Filter(self.filter)
        if self.pages is not None:
            Pages.parse(self.pages)
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise ConfigError(f"input.encoding {self.encoding!r} is unknown: try one like cp1252.") from None


@dataclass(frozen=True)
class DedupeConfig:
    by: Literal["pixels", "bytes"] = setting("pixels", "index", "answers", always=True)
    """Whether copies are found by their decoded `pixels`, or by their files' `bytes`, which is faster."""
    near: Literal["mark", "reuse"] | None = setting(None, "index", "output", always=True)
    """Also find pictures that only look alike, and `mark` them in the output or `reuse` one's answers for the rest."""
    near_distance: int = setting(20, "output", always=True, ge=0, le=64)
    """How many of the 256 bits of their perceptual hashes may differ between two pictures that look alike."""
