"""Inkling in vLLM, without its image and audio towers."""

from collections.abc import Iterable
from typing import Any

import torch
from vllm.models import inkling

from pipeline.engines.vllm.handoff import EmbeddingsOnly, takes_embeddings

_TOWER_WEIGHTS = ("model.visual.", "model.audio.")


@takes_embeddings
class InklingForConditionalGeneration(EmbeddingsOnly, inkling.InklingForConditionalGeneration):
    """The stock class builds its towers whatever the limits say, so they are dropped here."""

    modalities = ("image", "audio")

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.visual = None
        self.audio = None

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        return super().load_weights(weight for weight in weights if not weight[0].startswith(_TOWER_WEIGHTS))
