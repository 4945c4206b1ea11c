"""The interface of a language-model engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from pipeline.config.engine import LEAST_QUEUE_MIB
from pipeline.engines.choices import score_by_paths
from pipeline.errors import RowError

if TYPE_CHECKING:
    from collections.abc import Sequence

    import numpy as np

    from pipeline.config.engine import EngineConfig
    from pipeline.engines.choices import Path, Tokens, Tree
    from pipeline.models.base import Family
    from pipeline.records import Completion, Prompt, Sampling, StateSelection


@dataclass(frozen=True)
class EngineSpec:
    """One engine, with every choice made."""

    config: EngineConfig
    backend: str
    device: Literal["cpu", "gpu"]
    embedded: bool  # True takes embeddings; False takes decoded media and runs the stock encoder
    context_length: int
    max_media: int  # the most images and clips in one prompt
    max_media_tokens: int  # the longest layout of one of them
    gpu_memory: float = 0.9
    spans_nodes: bool = False  # its ranks take the GPUs of its actor's placement group
    adapters: dict[str, str] = field(default_factory=dict)  # name to location
    guided: bool = False  # some requests carry a schema
    generates: bool = True  # False if every request is for hidden states
    tapped_layers: frozenset[int] = frozenset()  # as in StateSelection
    shares_prefixes: bool = True  # False if no request would find its start in a prefix cache
    stock_video: bool = False  # pairs of frames go to the stock encoder
    engines_on_gpu: int = 1  # with this one
    queue_mib: int = LEAST_QUEUE_MIB  # of embeddings that it may hold
    sequences: int = 1024  # the most requests that a GPU runs at once


class Engine(ABC):
    """Takes many concurrent calls on one event loop and batches them. Cancelling a call aborts it.

    A request that the engine refuses raises RowError. A broken engine raises EngineDeadError.
    """

    wants_primers = False  # whether a shared prefix is reused only after `prime`
    computed_tokens: int | None = None  # prompt tokens so far that no cache held. None if it keeps no count

    def __init__(self, family: Family, spec: EngineSpec) -> None:
        self.family = family
        self.spec = spec

    @classmethod  # noqa: B027
    def check(cls, family: Family, spec: EngineSpec) -> None:
        """Raise ConfigError for what this engine cannot run. It imports nothing heavy."""

    @classmethod  # noqa: B027
    def preload(cls, spec: EngineSpec) -> None:
        """Import what `start` will need. It runs while the input is indexed, so only the spec's device is final."""

    @classmethod
    def capacity(cls, spec: EngineSpec) -> int:
        """How many calls to keep in flight so that batches stay full."""
        return 64

    @abstractmethod
    async def start(self) -> None:
        """Load the weights."""

    @abstractmethod
    async def generate(self, prompt: Prompt, sampling: Sampling) -> Completion: ...

    @abstractmethod
    async def score(self, prompt: Prompt, candidates: Sequence[int]) -> list[float]:
        """The log-probability of each candidate as the next token."""

    async def score_choices(self, prompt: Prompt, choices: Sequence[Tokens]) -> list[float]:
        """The log-probability of each choice's tokens together. By default, this calls `score` for each prefix."""

        async def follow(tree: Tree, path: Path) -> list[dict[int, float]]:
            return [dict(zip(tree[path[0]], await self.score(prompt.then(path[0]), tree[path[0]]), strict=True))]

        return await score_by_paths(choices, follow)

    async def prime(self, prefix: Prompt, again: bool = False) -> None:  # noqa: B027
        """Compute the start that several of the next prompts share. `again` says that it was primed lately."""

    async def hidden_states(self, prompt: Prompt, tap: StateSelection) -> np.ndarray:
        """[layers, positions, hidden] float32."""
        raise RowError("refused", "This engine gives no hidden states: set engine.backend to transformers.")

    @abstractmethod
    def close(self) -> None:
        """Free every process and device. Safe to call twice, and after a failed start."""
