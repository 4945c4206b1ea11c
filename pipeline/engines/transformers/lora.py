"""PEFT adapters on the transformers engine."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pipeline.engines.startup import one_line
from pipeline.errors import ConfigError, RowError

if TYPE_CHECKING:
    from collections.abc import Mapping

    from pipeline.engines.transformers.language import LanguageModel


class Adapters:
    """A job's only adapter is merged into the weights. Tasks' own are switched between batches."""

    def __init__(self, language: LanguageModel, locations: Mapping[str, str]) -> None:
        self._numbers = {name: f"adapter{number}" for number, name in enumerate(locations)}
        self._merged = list(locations.values()) == [language.family.config.lora]
        self._peft: Any = None
        for name, location in locations.items():
            self._load(language, self._numbers[name], location)
        if self._merged and self._peft is not None:
            self._peft.merge_and_unload()
        language.model.eval()

    def _load(self, language: LanguageModel, number: str, location: str) -> None:
        import peft

        folder = str(language.family.open_adapter(location).path())
        config = peft.PeftConfig.from_pretrained(folder)
        config.task_type = None
        try:
            if self._peft is None:
                self._peft = peft.PeftModel(language.adapter_root, config, adapter_name=number)
            else:
                self._peft.add_adapter(number, config)
            report = self._peft.load_adapter(folder, number, torch_device=str(language.device))
        except (ValueError, RuntimeError) as error:
            raise ConfigError(f"The adapter {location} does not fit this model ({one_line(error)}).") from error
        if report.unexpected_keys:
            raise ConfigError(
                f"The adapter {location} does not fit this model, which has no {report.unexpected_keys[0]}."
            )

    def activate(self, name: str | None) -> None:
        if self._merged:
            if name is None:
                raise RowError("bad_prompt", "model.lora is merged into this engine, so no prompt can skip it.")
        elif name is not None:
            self._peft.base_model.enable_adapter_layers()
            self._peft.set_adapter(self._numbers[name])
        elif self._peft is not None:
            self._peft.base_model.disable_adapter_layers()
