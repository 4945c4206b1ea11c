"""What a model family provides. Importing this, or planning with a family, loads no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Sequence

    import numpy as np
    import torch

    from pipeline.models.checkpoint import Checkpoint
    from pipeline.models.config import ModelConfig
    from pipeline.models.towers.base import Tower
    from pipeline.records import Layout, MediaInfo, Message, Prepared


class Family(ABC):
    """Small when pickled: it travels to every worker, and loads its tokenizer there on first use."""

    name: str
    has_tower: bool = True  # False for models that only stock vLLM can encode for

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        self.checkpoint = checkpoint
        self.config = config

    @property
    @abstractmethod
    def preprocessing(self) -> dict[str, Any]:
        """Every resolved setting that changes an embedding, as JSON values. It goes into the keys."""

    @property
    @abstractmethod
    def context_length(self) -> int: ...

    @property
    @abstractmethod
    def hidden_size(self) -> int: ...

    @abstractmethod
    def encode_chat(self, messages: Sequence[Message]) -> tuple[int, ...]:
        """Token ids up to the start of the answer, with one SLOT a media part. Text stays text."""

    @abstractmethod
    def encode_choices(self, choices: Sequence[str]) -> list[tuple[int, ...]]:
        """Each choice's tokens as the start of an answer. None is a prefix of another."""

    @abstractmethod
    def layout(self, info: MediaInfo) -> Layout:
        """The tokens for one SLOT. Raises RowError for media that the model cannot take."""

    @abstractmethod
    def prepare(self, media: np.ndarray, info: MediaInfo) -> Prepared:
        """Resize and cut up decoded media, on the CPU."""

    @abstractmethod
    def load_tower(self, device: torch.device, dtype: torch.dtype) -> Tower:
        """Load the tower and projector, and no other weights."""
