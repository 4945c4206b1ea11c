"""The `media` section of a job."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MediaConfig:
    background: str = "white"  # what transparent pixels are flattened onto
