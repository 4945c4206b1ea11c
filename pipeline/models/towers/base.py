"""A tower is a model's vision or audio encoder with its projector: prepared uint8 media in, embeddings out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import numpy as np
import torch

from pipeline.io.buffers import runs

if TYPE_CHECKING:
    from collections.abc import Sequence

    from pipeline.records import Prepared


class Tower(ABC):
    gpu_batch_tokens = 65_536

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    @abstractmethod
    def tokens(self, item: Prepared) -> int:
        """What the item takes of a batch's budget."""

    @abstractmethod
    def encode(self, data: torch.Tensor, items: Sequence[Prepared]) -> torch.Tensor:
        """The items' embeddings end to end, as [tokens, hidden]. It never waits for the device.

        The items are of one kind, and `data` holds their bytes end to end, on the device.
        """

    @torch.inference_mode()
    def embed(self, items: Sequence[Prepared]) -> list[torch.Tensor]:
        """Each item's embedding, from one batch of one kind. `TowerRunner` is the way to encode many."""
        rows = self.encode(join_bytes(items).to(self.device), items)
        return list(rows.split([item.rows for item in items]))


def join_bytes(items: Sequence[Prepared], pinned: bool = False) -> torch.Tensor:
    joined = torch.empty(sum(item.data.size for item in items), dtype=torch.uint8, pin_memory=pinned)
    parts = [item.data.reshape(-1) for item in items]
    np.concatenate(runs(parts), out=joined.numpy(), casting="no")
    return joined


def upload(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy a small table to the device. From pageable memory the copy could wait for queued work."""
    table = torch.from_numpy(values)
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table
