"""Stands where the engine would, in a job that asks only for the encoder's embeddings."""

from collections.abc import Sequence
from typing import NoReturn

from pipeline.engines.base import Engine, EngineSpec
from pipeline.errors import EngineDeadError
from pipeline.records import Prompt, Sampling


class NoEngine(Engine):
    @classmethod
    def capacity(cls, spec: EngineSpec) -> int:
        return 256

    async def start(self) -> None:
        pass

    async def generate(self, prompt: Prompt, sampling: Sampling) -> NoReturn:
        raise EngineDeadError("No language model is loaded.")

    async def score(self, prompt: Prompt, candidates: Sequence[int]) -> NoReturn:
        raise EngineDeadError("No language model is loaded.")

    def close(self) -> None:
        pass
