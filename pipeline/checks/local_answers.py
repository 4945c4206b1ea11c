"""Answers a few conversations from start to end in one process, without Ray: one side of a comparison."""

from __future__ import annotations

import asyncio
import gc
import traceback
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pipeline.checks.agreement import TOLERANCES, Verdict, judge, reconsider
from pipeline.engines import open_engine
from pipeline.engines.requests import as_tensor
from pipeline.errors import RowError
from pipeline.io.keys import hash_values
from pipeline.media.frame_pairs import paired_infos, paired_media, paired_tokens
from pipeline.records import MediaInput, Prompt, Sampling

if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable, Sequence

    import numpy as np

    from pipeline.engines.base import Engine, EngineSpec
    from pipeline.models.base import Family
    from pipeline.records import MediaInfo, Message, Prepared

_LIKELIEST = 10
_NUDGES = {"cpu": 64, "gpu": 256}  # the most tries for one difference
_NUDGES_AT_ONCE = 8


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
    return asyncio.run(_serving(engine, _answer, cases, make_prompts(family, spec, cases)))


def judge_cases(
    family: Family, spec: EngineSpec, cases: Sequence[Case], stock: Sequence[Any]
) -> list[tuple[Any, Verdict]]:
    """The split side's answers, each with its verdict against the stock one."""
    engine = open_engine(family, spec)
    return asyncio.run(_serving(engine, _judge, cases, make_prompts(family, spec, cases), stock))


def make_prompts(family: Family, spec: EngineSpec, cases: Sequence[Case]) -> list[Prompt]:
    media: dict[str, Any] = {}
    for case in cases:
        own: Any = list(map(family.prepare, case.media, case.infos)) if spec.embedded else case.media
        keys = (info.key for info in paired_infos(family, case.infos))
        media.update(zip(keys, paired_media(family, case.infos, own), strict=True))
    data = _embed(family, spec, media) if spec.embedded and media else media
    return [
        Prompt(
            paired_tokens(family, case.infos, family.encode_chat(case.messages)),
            tuple(
                MediaInput(info.key, info, data[info.key], spec.embedded) for info in paired_infos(family, case.infos)
            ),
            case.adapter,
        )
        for case in cases
    ]


def _embed(family: Family, spec: EngineSpec, media: dict[str, Prepared]) -> dict[str, np.ndarray]:
    import torch

    from pipeline.models.towers.runner import TowerRunner

    runner = TowerRunner(family, spec.device, family.resolve_dtype(spec.device))
    try:
        futures = {key: runner.submit(prepared) for key, prepared in media.items()}
        return {key: future.result() for key, future in futures.items()}
    finally:
        runner.close()
        del runner
        if spec.device == "gpu":  # the engine wants the card
            gc.collect()
            torch.cuda.empty_cache()


async def _serving(engine: Engine, work: Callable[..., Awaitable[list[Any]]], *arguments: object) -> list[Any]:
    try:
        await engine.start()
        return await work(engine, *arguments)
    finally:
        engine.close()


async def _answer(engine: Engine, cases: Sequence[Case], prompts: Sequence[Prompt]) -> list[Any]:
    slots = asyncio.Semaphore(engine.capacity(engine.spec))

    async def ask(case: Case, prompt: Prompt) -> Any:
        try:
            async with slots:
                return await engine.generate(prompt, case.sampling)
        except RowError as error:
            traceback.print_exc()
            return error

    return await asyncio.gather(*map(ask, cases, prompts))


async def _judge(
    engine: Engine, cases: Sequence[Case], prompts: Sequence[Prompt], stock: Sequence[Any]
) -> list[tuple[Any, Verdict]]:
    dtype = engine.family.resolve_dtype(engine.spec.device)
    tolerance = TOLERANCES[dtype]
    judged: list[tuple[Any, Verdict]] = []
    for case, prompt, ours, theirs in zip(cases, prompts, await _answer(engine, cases, prompts), stock, strict=True):
        if isinstance(ours, RowError) or isinstance(theirs, RowError):
            side, error = ("split", ours) if isinstance(ours, RowError) else ("stock", theirs)
            judged.append((ours, Verdict(False, f"the {side} side failed: {error}")))
            continue
        verdict = judge(ours, theirs, tolerance)
        # One difference that stands settles the comparison, and the tries are dear on a CPU.
        if verdict.token is not None and prompt.media and all(earlier.agrees for _, earlier in judged):
            short, nudged = replace(case, max_tokens=verdict.token + 1), []
            for first in range(0, _NUDGES[engine.spec.device], _NUDGES_AT_ONCE):
                tries = [_nudge(prompt, dtype, first + number) for number in range(_NUDGES_AT_ONCE)]
                answers = await _answer(engine, [short] * len(tries), tries)
                nudged += [answer for answer in answers if not isinstance(answer, RowError)]
                if (verdict := reconsider(verdict, ours, theirs, nudged, tolerance)).agrees:
                    break
        judged.append((ours, verdict))
    return judged


def _nudge(prompt: Prompt, dtype: str, seed: int) -> Prompt:
    """Each value of the embeddings stays, or moves to the next one above or below that the dtype can hold."""
    import torch

    def moved(media: MediaInput) -> MediaInput:
        rows = as_tensor(media.data, getattr(torch, dtype))
        towards = rows * torch.randint(3, rows.shape, generator=torch.Generator().manual_seed(seed))
        return replace(media, key=hash_values(media.key, seed), data=rows.nextafter(towards).float().numpy())

    return replace(prompt, media=tuple(map(moved, prompt.media)))
