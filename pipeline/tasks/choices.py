"""A task that is answered with the likeliest of its choices, and the probability of each."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.config.job import Job
from pipeline.engines.base import Engine
from pipeline.engines.choices import paths_of, tree_of
from pipeline.io import tables
from pipeline.models.base import Family
from pipeline.records import Answer, Prompt, Request
from pipeline.tasks.answering import ConstrainedTask, sampling_of
from pipeline.tasks.task import Settings


class ChoicesTask(ConstrainedTask):
    def __init__(self, name: str, job: Job, family: Family) -> None:
        super().__init__(name, job, family)
        self.texts = self.config.choices or ()
        self.choices = choices = self.answering_family.encode_choices(self.texts)  # each one's tokens
        self.uses_sampling = self.thinks_first
        self.answer_room = max(map(len, choices))
        self.engine_calls = len(paths_of(tree_of(choices))) + self.thinks_first

    def key_settings(self) -> dict[str, Any]:
        return super().key_settings() | {"choices": self.texts}

    async def fill(self, answer: Answer, engine: Engine, prompt: Prompt, request: Request) -> None:
        if self.thinks_first:
            prompt, _ = await self.think(answer, engine, prompt, sampling_of(request))
        answer["probabilities"] = shares = await choice_probabilities(engine, prompt, self.choices)
        winner = shares.index(max(shares))
        answer["text"] = self.texts[winner]
        answer["completion_tokens"] += len(self.choices[winner])

    @staticmethod
    def info_fields(settings: Settings, answers: pa.Table) -> dict[str, pa.Array]:
        choices, shares = settings["choices"], tables.whole(answers["probabilities"])
        present = shares.is_valid().to_numpy(zero_copy_only=False)
        names = pa.array(choices, pa.string()).take(np.tile(np.arange(len(choices)), present.sum()))
        offsets = pa.array(np.concatenate([[0], present.cumsum()]) * len(choices), pa.int32())
        return {"probabilities": pa.MapArray.from_arrays(offsets, names, shares.flatten(), mask=shares.is_null())}

    @staticmethod
    def labels(settings: Settings) -> Sequence[str]:
        return settings["choices"]


async def choice_probabilities(engine: Engine, prompt: Prompt, choices: Sequence[tuple[int, ...]]) -> list[float]:
    """Each choice's likelihood over all its tokens, as a share of all the choices' likelihood."""
    shared = len(commonprefix(choices))  # these tokens weigh the same on every choice
    totals = await engine.score_choices(prompt.then(choices[0][:shared]), [choice[shared:] for choice in choices])
    weights = np.exp(np.array(totals) - max(totals))
    return (weights / weights.sum()).tolist()
