"""What the reader of a file of many pictures provides."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

Address = tuple[int, ...]  # by which a reader finds a page or frame again
Size = tuple[int, int]  # width and height


@dataclass(frozen=True)
class Found:
    """One page or frame."""

    address: Address
    size: Size
    key: str | None  # None if only the file and the address tell it from others
    text: str | None = None  # a page's text layer
    seconds: float | None = None  # a frame's time from the start of its clip


class Container(Protocol):
    """Made from a path and a MediaConfig, in a child process. Its faults need not be RowErrors."""

    format: str

    @property
    def length(self) -> float:
        """In pages or in seconds."""

    def find(self, where: float, keyed: bool) -> Found:
        """The page of this number, from 1, or the frame that shows at this time."""

    def draw(self, address: Address, size: Size) -> np.ndarray:
        """[height, width, 3] uint8. What has pixels of its own may come at its own size."""

    def close(self) -> None: ...
