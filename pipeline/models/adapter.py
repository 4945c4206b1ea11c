"""PEFT LoRA adapters of the language model."""

import re
from pathlib import Path
from typing import Any

from pipeline.errors import ConfigError
from pipeline.models.checkpoint import read_json, tensor_shapes
from pipeline.models.stores import open_store

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_TOWER_MODULE = re.compile(r"\b(visual|vision_\w+|audio\w*|connector|\w*projector|embed_vision|mlp1)\.")
# Projections that read the hidden state, or write it.
_HIDDEN_SIDE = re.compile(r"\.(?:(?P<reads>q|k|v|gate|up)_proj\.lora_A|(?:o|down)_proj\.lora_B)\.")
_LAYER = re.compile(r"\.layers\.(\d+)\.")


class Adapter:
    def __init__(self, location: str) -> None:
        self.store = open_store(location, None, _CONFIG, "lora")
        self.config = read_json(self.store, _CONFIG)
        if (kind := self.config.get("peft_type")) != "LORA":
            raise ConfigError(f"lora {location!r} is a {kind} adapter, and only LORA adapters can be used.")
        if _WEIGHTS not in self.store.names:
            raise ConfigError(f"lora {location!r} holds no {_WEIGHTS}.")
        self._shapes = tensor_shapes(self.store.fetch(_WEIGHTS))
        if touched := next(filter(_TOWER_MODULE.search, self._shapes), None):
            raise ConfigError(
                f"lora {location!r} changes the encoder ({touched}), which all tasks share: "
                "merge it into the checkpoint with PEFT's merge_and_unload and name that as the model."
            )

    def check_fit(self, model: str, text_config: dict[str, Any]) -> None:
        """Refuse an adapter whose shapes show that it was made for another model. The engine finds other misfits."""
        sides = ((_HIDDEN_SIDE.search(name), shape) for name, shape in self._shapes.items() if shape)
        widths = {shape[-1 if side["reads"] else 0] for side, shape in sides if side}
        depth = max((int(layer[1]) + 1 for layer in map(_LAYER.search, self._shapes) if layer), default=0)
        width, layers = text_config.get("hidden_size"), text_config.get("num_hidden_layers")
        if width and widths and width not in widths:  # some models give a few layers another width
            reason = f"its hidden size is {min(widths)}, and that of {model} is {width}"
        elif layers and depth > layers:
            reason = f"it needs {depth} layers, and {model} has {layers}"
        else:
            return
        raise ConfigError(f"lora {self.store.location!r} was made for another model: {reason}.")

    @property
    def identity(self) -> str:
        return self.store.identity

    def path(self) -> Path:
        """The adapter's folder on this node."""
        return self.store.fetch_all([_CONFIG, _WEIGHTS])[0].parent
