"""Where each sequence lies in a packed batch."""

from __future__ import annotations

from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from pipeline.models.towers.base import upload

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    import torch


class Packing:
    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = lengths
        self.device = device
        self._blocks: dict[int, torch.Tensor] = {}

    def runs(self) -> Iterator[tuple[slice, int]]:
        """The tokens of each run of equally long sequences, and that length."""
        start = 0
        for length, run in groupby(self.lengths):
            stop = start + length * len(list(run))
            yield slice(start, stop), length
            start = stop

    def split(self, tokens: int) -> Iterator[tuple[slice, Packing]]:
        """Parts of whole sequences, each within `tokens` unless it is a single sequence."""
        start = 0
        part: list[int] = []
        for length in self.lengths:
            if part and sum(part) + length > tokens:
                yield slice(start, start + sum(part)), Packing(part, self.device)
                start, part = start + sum(part), []
            part.append(length)
        yield slice(start, start + sum(part)), Packing(part, self.device)

    def blocks(self, size: int) -> torch.Tensor:
        """[blocks, 3] int32: the sequence's first token, its length, and the block's place in it.

        Long sequences come first, so that the GPU's last wave of blocks is a short one.
        """
        if size not in self._blocks:
            starts = (np.cumsum(self.lengths) - self.lengths).tolist()
            blocks = [
                (start, length, offset)
                for length, start in sorted(zip(self.lengths, starts, strict=True), reverse=True)
                for offset in range(0, length, size)
            ]
            self._blocks[size] = upload(np.array(blocks, dtype=np.int32), self.device)
        return self._blocks[size]
