"""One request to its answer, on any engine, and what the kinds that generate tokens share."""

import json
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.job import Job
from pipeline.engines.base import Engine
from pipeline.errors import ConfigError, RowError
from pipeline.io import tables
from pipeline.models.base import Family
from pipeline.records import Answer, Completion, MediaInput, Prompt, Request, Sampling
from pipeline.tasks.task import Settings, Task


async def answer(engine: Engine, task: Task, request: Request, media: tuple[MediaInput, ...]) -> Answer:
    """Raises RowError if there is nothing to keep. An answer that cannot be used comes back with its `error`."""
    result: Answer = {"finish_reason": "stop", "prompt_tokens": request.prompt_tokens, "completion_tokens": 0}
    try:
        await task.fill(result, engine, Prompt(tuple(request.tokens), media, task.adapter), request)
    except RowError as error:
        if not result["completion_tokens"] or error.transient:
            raise
        result["error"] = error.as_record()
    return result


def sampling_of(request: Request) -> Sampling:
    settings = json.loads(request.sampling or "{}")
    return Sampling(**settings | {"stop": tuple(settings.get("stop", ()))})


async def generate(answer: Answer, engine: Engine, prompt: Prompt, sampling: Sampling) -> Completion:
    """One call of the engine, counted in the answer."""
    completion = await engine.generate(prompt, sampling)
    answer["finish_reason"] = completion.finish_reason
    answer["completion_tokens"] += len(completion.token_ids)
    return completion


def unfinished_thought() -> RowError:
    return RowError("unfinished_thought", "The model was still thinking: raise max_tokens, or set thinking to false.")


class GeneratingTask(Task):
    uses_sampling = True

    def key_settings(self) -> dict[str, Any]:
        return {"confidence": True} if self.config.confidence else {}

    @staticmethod
    def column(settings: Settings, answers: pa.Table) -> pa.Array:
        return tables.whole(pc.if_else(pc.is_null(answers["error"]), answers["text"], None).cast(pa.string()))

    async def think(
        self, answer: Answer, engine: Engine, prompt: Prompt, sampling: Sampling
    ) -> tuple[Prompt, Sampling]:
        """The prompt with a whole thought after it, and what is left of the answer's tokens.

        Choices, a schema and stop strings bind the answer alone, so the thought is a request of its own.
        """
        thought = self.family.thought
        assert thought and thought.markers
        opening, closing = thought.markers
        tokens = prompt.token_ids + (() if thought.is_open(prompt.token_ids) else (opening,))
        room = sampling.max_tokens - (len(tokens) - len(prompt.token_ids)) - len(thought.bridge) - self.answer_room
        thinking = replace(sampling, max_tokens=max(1, room), stop=(), stop_token=closing)
        completion = await generate(answer, engine, replace(prompt, token_ids=tokens), thinking)
        answer["reasoning"] = completion.text
        if room < 1 or completion.token_ids[-1] != closing:
            raise unfinished_thought()
        tokens += completion.token_ids + thought.bridge
        left = sampling.max_tokens - (len(tokens) - len(prompt.token_ids))
        return replace(prompt, token_ids=tokens), replace(sampling, max_tokens=left)


class ConstrainedTask(GeneratingTask):
    """Its answer takes a set form, after a thought if the task asks for one."""

    constrained = True

    def __init__(self, name: str, job: Job, family: Family) -> None:
        super().__init__(name, job, family)
        self.thinks_first = bool(self.config.thinking)
        if self.thinks_first and not self.family.thought:
            raise ConfigError(
                f"tasks.{name}.thinking cannot be true: mmpipe cannot tell where this model's thoughts end."
            )
        self.overlap = 0 if self.thinks_first else self.family.chat.overlap
        self.engine_calls = 1 + self.thinks_first

    @property
    def answering_family(self) -> Family:
        """After a thought, an answer starts as it would without one."""
        return self.family.with_thinking(False, f"tasks.{self.name}.thinking") if self.thinks_first else self.family

    def key_settings(self) -> dict[str, Any]:
        return super().key_settings() | ({"thinks_first": True} if self.thinks_first else {})
