"""A task that is answered in free text."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.job import Job
from pipeline.engines.base import Engine
from pipeline.engines.requests import cut_at_stop
from pipeline.models.base import Family
from pipeline.models.thought import Thought
from pipeline.records import Answer, Prompt, Request
from pipeline.tasks.answering import GeneratingTask, generate, sampling_of, unfinished_thought
from pipeline.tasks.confidence import token_probabilities
from pipeline.tasks.task import Settings


class TextTask(GeneratingTask):
    def __init__(self, name: str, job: Job, family: Family) -> None:
        super().__init__(name, job, family)
        self.unthinking = self.family.without_default_thinking()
        self.undeclared_stops = sorted(set(self.family.stop_token_ids) - set(self.family.declared_stop_token_ids))
        self.engine_calls = 1 + bool(self.config.thinking and self.config.stop and self.family.thought)

    async def fill(self, answer: Answer, engine: Engine, prompt: Prompt, request: Request) -> None:
        sampling, thought = sampling_of(request), self.family.thought
        opened = bool(thought and thought.is_open(prompt.token_ids))
        thinks_first = sampling.stop and (opened or self.config.thinking)
        if thought and thinks_first:
            prompt, sampling = await self.think(answer, engine, prompt, sampling)
        watched = () if self.config.confidence else None
        completion = await generate(answer, engine, prompt, replace(sampling, watched=watched))
        answer["text"], thought_tokens = completion.text, 0
        if not thinks_first:
            answer["prompt_tokens"] = completion.prompt_tokens  # only stock vLLM knows some models' layouts
        if thought and not thinks_first and (parts := thought.split(completion.token_ids, opened, self.family.decode)):
            answer["reasoning"], text = parts
            answer["text"] = text and cut_at_stop(text, sampling.stop).strip()
            if text is None:
                raise unfinished_thought()
            if self.config.confidence:
                thought_tokens = self._thought_length(thought, completion.token_ids, opened)
        if self.config.confidence and (chances := token_probabilities(completion)[thought_tokens:]):
            answer["probabilities"] = [fmean(chances), min(chances)]

    def _thought_length(self, thought: Thought, tokens: Sequence[int], opened: bool) -> int:
        def has_ended(length: int) -> bool:
            parts = thought.split(tokens[:length], opened, self.family.decode)
            return parts is not None and parts[1] is not None

        return bisect_left(range(len(tokens)), True, key=has_ended)

    @staticmethod
    def info_fields(settings: Settings, answers: pa.Table) -> dict[str, pa.Array]:
        if not settings.get("confidence"):
            return {}
        names = ("mean_probability", "lowest_probability")
        return {name: pc.list_element(answers["probabilities"], at) for at, name in enumerate(names)}

    @staticmethod
    def labels(settings: Settings) -> Sequence[str] | None:
        return () if settings.get("n", 1) == 1 else None
