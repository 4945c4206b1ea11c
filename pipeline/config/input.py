"""The `input` and `dedupe` sections of a job."""

import io
from dataclasses import dataclass
from typing import Literal

from pipeline.config.filters import Filter
from pipeline.errors import ConfigError

Format = Literal[
    "parquet", "webdataset", "jsonl", "json", "csv", "tsv", "folder", "zip", "arrow", "delta", "iceberg", "lance"
]


@dataclass(frozen=True)
class InputConfig:
    uri: str  # a file, a folder, a pattern, or a .txt file that lists files
    format: Format | None = None
    media: tuple[str, ...] | None = None  # the columns that hold media; detected when unset
    id: str | None = None  # the column that names a row in messages
    limit: int | None = None  # take only the first rows
    sample: float | None = None  # the fraction of rows to take
    seed: int = 0
    filter: str | None = None
    exclude: tuple[str, ...] = ()  # patterns over paths under the input's root
    encoding: str | None = None  # of text files that have no byte-order mark and are not UTF-8
    base: str | None = None  # where rows' relative paths start, in place of their shard's folder
    allow_paths: tuple[str, ...] = ()  # folders besides the input's root that rows may point into
    allow_hosts: tuple[str, ...] = ()  # private hosts or networks that rows may point at
    http_timeout: float = 30.0  # seconds for one attempt at one URL
    http_per_host: int = 8  # connections from one worker
    max_line_bytes: int = 128 << 20
    max_depth: int = 32  # of nested JSON
    rows: str | None = None  # the dotted path to a JSON file's rows, or "." for its top; detected when unset
    media_optional: bool = False  # ask a row whose media cells are empty, even if it holds no prompt of its own

    def __post_init__(self) -> None:
        for name in ("limit", "http_timeout", "http_per_host", "max_line_bytes", "max_depth"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ConfigError(f"input.{name} must be above 0.")
        if self.sample is not None and not 0 < self.sample <= 1:
            raise ConfigError("input.sample is a fraction above 0 and at most 1; input.limit takes a count.")
        if self.filter is not None:
            Filter(self.filter)
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise ConfigError(f"input.encoding {self.encoding!r} is unknown: try one like cp1252.") from None


@dataclass(frozen=True)
class DedupeConfig:
    by: Literal["pixels", "bytes"] = "pixels"
    near: Literal["mark", "reuse"] | None = None  # what to do with pictures that only look alike
    near_distance: int = 20  # how many of the perceptual hash's 256 bits may differ

    def __post_init__(self) -> None:
        if not 0 <= self.near_distance <= 64:
            raise ConfigError("dedupe.near_distance must be from 0 to 64.")
