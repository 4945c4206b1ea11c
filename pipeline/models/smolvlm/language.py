"""SmolVLM's and Idefics3's language model in transformers."""

from pipeline.engines.transformers.language import LanguageModel


class Language(LanguageModel):
    towers = ("model.vision_model", "model.connector")
