"""A task that is answered in free text."""

from collections.abc import Sequence

from pipeline.config.job import Job
from pipeline.engines.base import Engine
from pipeline.engines.requests import cut_at_stop
from pipeline.models.base import Family
from pipeline.records import Answer, Prompt, Request
from pipeline.tasks.answering import GeneratingTask, generate, sampling_of, unfinished_thought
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
        completion = await generate(answer, engine, prompt, sampling)
        answer["text"] = completion.text
        if thinks_first:
            return
        answer["prompt_tokens"] = completion.prompt_tokens  # only stock vLLM knows some models' layouts
        if thought and (parts := thought.split(completion.token_ids, opened, self.family.decode)):
            answer["reasoning"], text = parts
            answer["text"] = text and cut_at_stop(text, sampling.stop).strip()
            if text is None:
                raise unfinished_thought()

    @staticmethod
    def labels(settings: Settings) -> Sequence[str] | None:
        return () if settings.get("n", 1) == 1 else None
