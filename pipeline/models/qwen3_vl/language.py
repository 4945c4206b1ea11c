"""Qwen3-VL's language model in transformers, dense or MoE."""

from typing import Any

import torch

from pipeline.models.qwen import language


class Language(language.Language):
    def load(self, **options: Any) -> Any:
        model, report = super().load(**options)
        model.model.language_model.register_forward_pre_hook(self._split_taps, with_kwargs=True)
        return model, report

    def _split_taps(self, _: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """A prompt arrives as wide as an embedding, with zeros for the taps of its text. An answer's token has none."""
        first, *taps = kwargs["inputs_embeds"].split(self.family.hidden_size, dim=-1)
        return args, kwargs | {
            "inputs_embeds": first,
            "visual_pos_masks": first.new_ones(first.shape[:2], dtype=torch.bool),
            "deepstack_visual_embeds": [tap.flatten(0, 1) for tap in taps],
        }
