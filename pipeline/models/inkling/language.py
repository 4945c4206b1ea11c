"""Inkling's language model in transformers."""

from typing import Any

from transformers import InklingConfig

from pipeline.engines.transformers.language import LanguageModel


class Language(LanguageModel):
    """A text-only checkpoint loads through the multimodal class too, as only that one has the renames."""

    towers = ("model.vision_tower", "model.audio_tower")
    comparable = False  # its processor does not enlarge images as vLLM's does

    @property
    def architecture(self) -> str:
        return "InklingForConditionalGeneration"

    def load(self, **options: Any) -> Any:
        text = {name: value for name, value in self.family.text_config.items() if name != "model_type"}
        if "dense_intermediate_size" in text:
            # The publisher's `intermediate_size` is the experts', which transformers overwrites before 5.20.
            text.setdefault("moe_intermediate_size", text["intermediate_size"])
        # The tower is dropped, but its default depth cannot be built.
        config = InklingConfig(text_config=text, vision_config={"num_hidden_layers": 4})
        if quantization := self.family.checkpoint.config.get("quantization_config"):
            config.quantization_config = quantization
        return super().load(config=config, **options)

    @property
    def padding_limit(self) -> int | None:
        return self.model.config.text_config.log_scaling_n_floor
