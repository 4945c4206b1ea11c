"""Inkling's language model in transformers."""

from pipeline.engines.transformers.language import LanguageModel


class Language(LanguageModel):
    towers = ("model.vision_tower", "model.audio_tower")

    @property
    def padding_limit(self) -> int | None:
        return self.model.config.get_text_config().log_scaling_n_floor
