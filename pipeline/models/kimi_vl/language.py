"""Kimi-VL's language model. Transformers has no Kimi-VL class, but this part is its DeepSeek-V3."""

from typing import Any

import torch
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

from pipeline.engines.transformers.language import LanguageModel


class Language(LanguageModel):
    comparable = False

    def load(self, **options: Any) -> Any:
        settings = {name: value for name, value in self.family.text_config.items() if name != "model_type"}
        if quantization := self.family.checkpoint.config.get("quantization_config"):
            settings["quantization_config"] = quantization
        return DeepseekV3ForCausalLM.from_pretrained(
            self.family.checkpoint.folder(),
            config=DeepseekV3Config(**settings),
            key_mapping={r"^language_model\.": ""},
            **options,
        )

    @property
    def adapter_root(self) -> torch.nn.Module:
        return torch.nn.ModuleDict({"language_model": self.model})
