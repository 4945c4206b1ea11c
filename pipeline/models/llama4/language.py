"""Llama 4's language model in transformers."""

from pipeline.engines.transformers.language import LanguageModel


class Language(LanguageModel):
    towers = ("vision_model", "multi_modal_projector")

    @property
    def padding_limit(self) -> int | None:
        config = self.model.config.text_config
        return int(config.floor_scale) - 1 if config.attn_temperature_tuning else None
