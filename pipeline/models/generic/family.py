"""Any other model. Stock vLLM preprocesses and encodes its images, so only the chat is ours."""

import contextlib
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from pipeline.config.model import ModelConfig
from pipeline.errors import ConfigError, RowError
from pipeline.models.base import Family
from pipeline.models.chat import turn
from pipeline.models.checkpoint import Checkpoint
from pipeline.records import Layout, MediaInfo

_LENGTH_KEYS = (
    "max_position_embeddings",
    "model_max_length",
    "max_sequence_length",
    "seq_length",
    "n_positions",
)
# For a config that leaves these to a class that transformers does not have.
_USUAL_LENGTH = 8192
_USUAL_WIDTH = 4096


class Generic(Family):
    name = "generic"
    has_tower = False

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        super().__init__(checkpoint, config)
        token = self._image_token()
        self.media_tokens = {} if token is None else {"image": token}

    def _image_token(self) -> int | None:
        """The marker that the template adds for an image, and of several the one that the config names."""
        question = turn("user", "What is this?")
        with_image = {"role": "user", "content": [{"type": "image"}, *question["content"]]}
        without = self.chat.encode([question])
        try:
            added = [token for token in self.chat.encode([with_image]) if token not in without]
        except RowError:
            return None
        markers = [token for token in added if token in self.tokenizer.markers.values()]
        named = [self.checkpoint.config.get(key) for key in ("image_token_id", "image_token_index")]
        return next((token for token in markers if token in named), markers[0] if markers else None)

    @property
    def preprocessing(self) -> dict[str, Any]:
        return {}

    @property
    def states_context(self) -> bool:
        return any(map(self.text_config.get, _LENGTH_KEYS))

    @cached_property
    def context_length(self) -> int:
        config = self.text_config if self.states_context else self._class_defaults()
        return next(filter(None, map(config.get, _LENGTH_KEYS)), _USUAL_LENGTH)

    def _class_defaults(self) -> dict[str, Any]:
        """Transformers saves only the values that differ from these. Asking for them loads torch."""
        from transformers import AutoConfig

        with contextlib.suppress(ValueError, TypeError):
            kind = self.text_config.get("model_type") or self.checkpoint.config.get("model_type", "")
            return AutoConfig.for_model(kind).get_text_config().to_dict()
        return {}

    @property
    def hidden_size(self) -> int:
        return self.text_config.get("hidden_size", _USUAL_WIDTH)

    @property
    def vocab_size(self) -> int:
        return self.text_config.get("vocab_size") or self.tokenizer.size

    def layout(self, info: MediaInfo) -> Layout:
        """The bare placeholder: only the engine knows how long it becomes."""
        token = self.media_tokens[info.kind]
        return Layout((token,), token, ())

    def prepare(self, media: np.ndarray, info: MediaInfo) -> NoReturn:
        self._refuse()

    def load_tower(self, device: object, dtype: object) -> NoReturn:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise ConfigError(f"mmpipe has no encoder for {self.config.name}: set encoder.mode to engine.")
