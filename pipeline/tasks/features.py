"""Tasks that are answered with vectors: the encoder's embedding, or the language model's hidden states."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.job import Job
from pipeline.engines.base import Engine
from pipeline.errors import ConfigError
from pipeline.io import tables
from pipeline.io.keys import hash_values
from pipeline.models.base import Family
from pipeline.records import Answer, Prompt, Request, StateSelection
from pipeline.tasks.task import Settings, Task

_POSITIONS = {"last": 1, "marker": 8, "all": 512}  # guesses, made before any prompt is read


def pool(embedding: np.ndarray) -> np.ndarray:
    """The mean over an embedding's tokens, as [1, hidden] float32."""
    if embedding.dtype == np.uint16:  # bfloat16 is the upper half of a float32
        embedding = (embedding.astype(np.uint32) << 16).view(np.float32)
    return embedding.mean(axis=0, keepdims=True, dtype=np.float32)


class EmbeddingTask(Task):
    has_prompt = generates = False
    vectors = 1

    def __init__(self, name: str, job: Job, family: Family) -> None:
        super().__init__(name, job, family)
        if not (family.has_tower and family.kinds):
            raise ConfigError(
                f"tasks.{name}.embedding needs one of mmpipe's own vision encoders, and {family.config.name} has none."
            )

    def key(self, encoder_key: str, engine_settings: object) -> str:
        return hash_values(encoder_key, "mean embedding")

    async def fill(self, answer: Answer, engine: Engine, prompt: Prompt, request: Request) -> None:
        answer["vectors"] = [np.mean([pool(item.data)[0] for item in prompt.media], axis=0)[: self.family.hidden_size]]

    @staticmethod
    def column(settings: Settings, answers: pa.Table) -> pa.Array:
        return pc.list_element(tables.whole(answers["vectors"]), 0)


class HiddenStatesTask(Task):
    generates = False

    def __init__(self, name: str, job: Job, family: Family) -> None:
        super().__init__(name, job, family)
        wanted, setting = self.config.hidden_states, f"tasks.{name}.hidden_states"
        assert wanted
        count = family.text_config.get("num_hidden_layers", 0) + 1
        if not all(-count <= layer < count for layer in wanted.layers):
            raise ConfigError(f"{setting}.layers must be from {-count} to {count - 1} for {family.config.name}.")
        marker = [] if wanted.marker is None else family.tokenizer.encode(wanted.marker)
        if wanted.marker is not None and len(marker) != 1:
            raise ConfigError(
                f"{setting}.marker must be one token, and {wanted.marker!r} is {len(marker)} to this model."
            )
        self.hidden_layers = layers = tuple(layer % count - count for layer in wanted.layers)
        self.selection = StateSelection(layers, wanted.at, *marker)
        self.vectors = len(layers) * _POSITIONS[wanted.at]

    def key_settings(self) -> dict[str, Any]:
        return {"hidden_states": asdict(self.selection)}

    async def fill(self, answer: Answer, engine: Engine, prompt: Prompt, request: Request) -> None:
        states = await engine.hidden_states(prompt, self.selection)
        answer["vectors"] = list(states.reshape(-1, states.shape[-1]))

    @staticmethod
    def column(settings: Settings, answers: pa.Table) -> pa.Array:
        vectors = tables.whole(answers["vectors"])  # stored as a flat list, layer by layer
        if settings["hidden_states"]["at"] == "last":
            return vectors
        layers = len(settings["hidden_states"]["layers"])
        positions = np.repeat(pc.list_value_length(vectors).drop_null().to_numpy() // layers, layers)
        by_layer = pa.LargeListArray.from_arrays(np.cumsum([0, *positions]), vectors.flatten())
        present = vectors.is_valid().to_numpy(zero_copy_only=False)
        return pa.LargeListArray.from_arrays(np.cumsum([0, *present]) * layers, by_layer, mask=vectors.is_null())
