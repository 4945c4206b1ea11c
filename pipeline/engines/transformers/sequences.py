"""What the model has read of a batch, from which its sequences go on, or branch, a token at a time."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.functional import pad


@dataclass
class Sequences:
    model: Any
    mask: torch.Tensor  # [rows, tokens], 0 at the padding
    positions: torch.Tensor  # [..., rows, tokens], of the tokens that are read next or were read last
    cache: Any = None

    def read(self, embeddings: torch.Tensor, hidden_states: bool = False) -> Any:
        output = self.model(
            inputs_embeds=embeddings,
            attention_mask=self.mask,
            position_ids=self.positions,
            past_key_values=self.cache,
            use_cache=True,
            logits_to_keep=1,
            output_hidden_states=hidden_states,
        )
        self.cache = output.past_key_values
        return output

    def extend(self, rows: list[int], tokens: torch.Tensor) -> torch.Tensor:
        """Keep these rows, which may repeat, and give each its token. Returns the logits that follow."""
        greatest = self.positions.movedim(-2, 0).flatten(1).amax(1, keepdim=True)
        self.positions = (greatest + 1).expand(*self.positions.shape[:-1], 1)
        if rows != list(range(len(self.mask))):
            kept = torch.tensor(rows, device=self.mask.device)
            self.cache.reorder_cache(kept)
            self.mask, self.positions = self.mask[kept], self.positions[..., kept, :]
        self.mask = pad(self.mask, (0, 1), value=1)
        return self.read(self.model.get_input_embeddings()(tokens[:, None])).logits[:, -1].float()

    def copy(self) -> Sequences:
        return replace(self, cache=copy.deepcopy(self.cache))
