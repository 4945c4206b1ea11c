"""Answers a few conversations from start to end in one process, without Ray: one side of a comparison."""

from __future__ import annotations

import asyncio
import gc
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pipeline.engines import open_engine
from pipeline.errors import RowError
from pipeline.records import MediaInput, Prompt, Sampling

if TYPE_CHECKING:
    from collections.abc import Sequence

    import numpy as np

    from pipeline.engines.base import Engine, EngineSpec
    from pipeline.models.base import Family
    from pipeline.records import MediaInfo, Message

_LIKELIEST = 10


@dataclass(frozen=True)
class Case:
    messages: list[Message]
    infos: Sequence[MediaInfo]
    media: Sequence[np.ndarray]  # decoded
    max_tokens: int
    adapter: str | None = None

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.max_tokens, logprobs=_LIKELIEST)


def answer_cases(family: Family, spec: EngineSpec, cases: Sequence[Case]) -> list[Any]:
    """A Traced or a RowError for each case."""
    if spec.backend == "transformers" and not spec.embedded:
        from pipeline.engines.transformers.stock import StockModel

        stock = StockModel(family, spec)
        return [stock.answer(case) for case in cases]
    engine = open_engine(family, spec)
    return asyncio.run(_answer(engine, cases, make_prompts(family, spec, cases)))


def make_prompts(family: Family, spec: EngineSpec, cases: Sequence[Case]) -> list[Prompt]:
    media = {info.key: (info, data) for case in cases for info, data in zip(case.infos, case.media, strict=True)}
    data = _embed(family, spec, media) if spec.embedded and media else {key: pair[1] for key, pair in media.items()}
    return [
        Prompt(
            family.encode_chat(case.messages),
            tuple(MediaInput(info.key, info, data[info.key], spec.embedded) for info in case.infos),
            case.adapter,
        )
        for case in cases
    ]


def _embed(family: Family, spec: EngineSpec, media: dict[str, tuple[MediaInfo, np.ndarray]]) -> dict[str, np.ndarray]:
    import torch

    from pipeline.models.towers.runner import TowerRunner

    runner = TowerRunner(family, spec.device, family.resolve_dtype(spec.device))
    try:
        futures = {key: runner.submit(family.prepare(data, info)) for key, (info, data) in media.items()}
        return {key: future.result() for key, future in futures.items()}
    finally:
        runner.close()
        del runner
        if spec.device == "gpu":  # the engine wants the card
            gc.collect()
            torch.cuda.empty_cache()


async def _answer(engine: Engine, cases: Sequence[Case], prompts: Sequence[Prompt]) -> list[Any]:
    slots = asyncio.Semaphore(engine.capacity(engine.spec))

    async def ask(case: Case, prompt: Prompt) -> Any:
        try:
            async with slots:
                return await engine.generate(prompt, case.sampling)
        except RowError as error:
            return error

    try:
        await engine.start()
        return await asyncio.gather(*map(ask, cases, prompts))
    finally:
        engine.close()
