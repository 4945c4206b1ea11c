"""A family's language model in transformers. Each family's `language.py` has a subclass named Language."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import transformers

from pipeline.errors import ConfigError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from pipeline.engines.requests import Placed
    from pipeline.models.base import Family


class LanguageModel:
    """By default the stock multimodal class less its towers, so that renames and adapters fit as they are."""

    towers: ClassVar[tuple[str, ...]] = ()  # module paths in the stock class
    comparable: ClassVar[bool] = True  # transformers has a whole model that prepares media as we do

    def __init__(self, family: Family, device: torch.device, dtype: torch.dtype, **options: Any) -> None:
        self.family = family
        self.device = device
        if device.type != "cpu" and importlib.util.find_spec("accelerate"):
            options["device_map"] = device  # skips the copy in host memory
        # Newer releases would fetch kernels from the hub, and run them, unasked.
        model, report = self.load(dtype=dtype, output_loading_info=True, use_kernels=False, **options)
        if missing := sorted(report["missing_keys"]):
            raise ConfigError(
                f"{family.config.name} lacks {len(missing)} language-model weights, such as {missing[0]}."
            )
        self.model = (model if "device_map" in options else model.to(device)).eval()

    def load(self, **options: Any) -> Any:
        """The result of `from_pretrained`."""
        stock = getattr(transformers, self.architecture)
        return _without(stock, self.towers).from_pretrained(self.family.checkpoint.folder(), **options)

    @property
    def architecture(self) -> str:
        return self.family.checkpoint.config["architectures"][0]

    @property
    def adapter_root(self) -> torch.nn.Module:
        """The module from which an adapter's weight names start."""
        return self.model

    @property
    def padding_limit(self) -> int | None:
        """Past this many tokens the model counts padding as position, so such prompts cannot be padded."""
        return None

    def positions(self, length: int, placed: Sequence[Placed]) -> torch.Tensor:
        """One prompt's position ids, [..., length]. The answer goes on from the greatest."""
        return torch.arange(length)


def _without(stock: Any, towers: Sequence[str]) -> Any:
    """`from_pretrained` builds on the meta device, and reads no weight whose module is gone."""

    def __init__(self: Any, config: Any) -> None:
        stock.__init__(self, config)
        for path in towers:
            parent, _, name = path.rpartition(".")
            setattr(self.get_submodule(parent), name, None)
        ignored = self._keys_to_ignore_on_load_unexpected or ()
        self._keys_to_ignore_on_load_unexpected = {*ignored, *(f"^{path}\\." for path in towers)}

    # Under another module's name, transformers would skip the class's checkpoint conversions.
    return type(stock.__name__, (stock,), {"__init__": __init__, "__module__": stock.__module__})
