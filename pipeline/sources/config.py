"""The `input` and `dedupe` sections of a job."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class InputConfig:
    uri: str
    format: str | None = None
    media: tuple[str, ...] | None = None  # the columns that hold media; detected when unset
    id: str | None = None
    limit: int | None = None  # take only the first rows


@dataclass(frozen=True)
class DedupeConfig:
    by: Literal["pixels", "bytes"] = "pixels"
