"""PEFT LoRA adapters of the language model."""

import re
from pathlib import Path

from pipeline.errors import ConfigError
from pipeline.models.checkpoint import read_json, tensor_names
from pipeline.models.stores import open_store

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_TOWER_MODULE = re.compile(r"\b(visual|vision_\w+|audio\w*|connector|\w*projector|embed_vision|mlp1)\.")


class Adapter:
    def __init__(self, location: str) -> None:
        self.store = open_store(location, None, _CONFIG, "lora")
        self.config = read_json(self.store, _CONFIG)
        if (kind := self.config.get("peft_type")) != "LORA":
            raise ConfigError(f"lora {location!r} is a {kind} adapter, and only LORA adapters can be used.")
        if _WEIGHTS not in self.store.names:
            raise ConfigError(f"lora {location!r} holds no {_WEIGHTS}.")
        if touched := next(filter(_TOWER_MODULE.search, tensor_names(self.store.fetch(_WEIGHTS))), None):
            raise ConfigError(
                f"lora {location!r} changes the encoder ({touched}), which all tasks share: "
                "merge it into the checkpoint with PEFT's merge_and_unload and name that as the model."
            )

    @property
    def identity(self) -> str:
        return self.store.identity

    def path(self) -> Path:
        """The adapter's folder on this node."""
        return self.store.fetch_all([_CONFIG, _WEIGHTS])[0].parent
