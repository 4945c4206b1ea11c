"""Llama 4's language model in transformers."""

from typing import Any

from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, WeightConverter

from pipeline.engines.transformers.language import LanguageModel


class Language(LanguageModel):
    towers = ("vision_model", "multi_modal_projector")

    def load(self, **options: Any) -> Any:
        # Transformers reads experts that are stored one by one only through a quantiser.
        fusing = [] if "quantization_config" in self.family.checkpoint.config else _fusing_experts()
        register_checkpoint_conversion_mapping(self.architecture, fusing, overwrite=True)
        return super().load(**options)

    @property
    def padding_limit(self) -> int | None:
        config = self.model.config.text_config
        return int(config.floor_scale) - 1 if config.attn_temperature_tuning else None


def _fusing_experts() -> list[Any]:
    gate, up, down = (f"feed_forward.experts.*.{name}_proj.weight" for name in ("gate", "up", "down"))
    return [
        WeightConverter(
            [gate, up],
            "feed_forward.experts.gate_up_proj",
            [MergeModulelist(dim=0), Concatenate(dim=1), Transpose(1, 2)],
        ),
        WeightConverter(down, "feed_forward.experts.down_proj", [MergeModulelist(dim=0), Transpose(1, 2)]),
    ]
