"""One request to its answer, on any engine."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.engines.base import Engine
from pipeline.engines.requests import cut_at_stop
from pipeline.errors import RowError
from pipeline.records import Completion, MediaInput, Prompt, Request, Sampling
from pipeline.tasks.choices import choice_probabilities, opening_length
from pipeline.tasks.schema import check_answer
from pipeline.tasks.task import Task

Answer = dict[str, Any]  # columns of schemas.ANSWERS


async def answer(engine: Engine, task: Task, request: Request, media: tuple[MediaInput, ...]) -> Answer:
    """Raises RowError if there is nothing to keep. An answer that cannot be used comes back with its `error`."""
    prompt = Prompt(tuple(request.tokens), media, task.adapter)
    result: Answer = {"finish_reason": "stop", "prompt_tokens": request.prompt_tokens, "completion_tokens": 0}
    if task.config.embedding:
        return result | {"vectors": [np.mean([pool(item.data)[0] for item in media], axis=0)]}
    if task.tap:
        states = await engine.hidden_states(prompt, task.tap)
        return result | {"vectors": list(states.reshape(-1, states.shape[-1]))}
    settings = json.loads(request.sampling or "{}")
    sampling = Sampling(**settings | {"stop": tuple(settings.get("stop", ()))})
    try:
        await _generate(engine, task, prompt, sampling, result)
    except RowError as error:
        if not result["completion_tokens"] or error.transient:
            raise
        result["error"] = error.as_record()
    return result


def engine_calls(task: Task) -> int:
    """How often one prompt goes to the engine: again for each branch of longer choices, and again after a thought."""
    thought = bool(task.family.thought and task.config.thinking and (task.choices or task.schema or task.config.stop))
    if not task.choices:
        return 1 + thought
    start = opening_length(task.choices)
    return len({choice[:end] for choice in task.choices for end in range(start, len(choice))}) + thought


def pool(embedding: np.ndarray) -> np.ndarray:
    """The mean of an embedding's rows, as [1, hidden] float32."""
    if embedding.dtype == np.uint16:  # bfloat16 is the upper half of a float32
        embedding = (embedding.astype(np.uint32) << 16).view(np.float32)
    return embedding.mean(axis=0, keepdims=True, dtype=np.float32)


async def _generate(engine: Engine, task: Task, prompt: Prompt, sampling: Sampling, result: Answer) -> None:
    thought = task.family.thought
    opened = bool(thought and thought.is_open(prompt.token_ids))
    constrained = task.choices or task.schema
    # Choices, a schema and stop strings bind the answer alone, so the thought is a request of its own.
    thinks_first = task.config.thinking if constrained else sampling.stop and (opened or task.config.thinking)
    if thought and thinks_first:
        prompt, sampling = await _think(engine, task, prompt, sampling, result)
    if task.choices and task.config.choices:
        shares = await choice_probabilities(engine, prompt, task.choices)
        winner = shares.index(max(shares))
        result.update(text=task.config.choices[winner], probabilities=shares)
        result["completion_tokens"] += len(task.choices[winner])
        return
    if task.schema:
        prompt = replace(prompt, token_ids=prompt.token_ids + task.lead)
        sampling = replace(sampling, schema=task.schema, max_tokens=max(1, sampling.max_tokens - len(task.lead)))
    completion = await engine.generate(prompt, sampling)
    _count(completion, result)
    result["text"] = completion.text
    if not (thinks_first or task.schema):
        result["prompt_tokens"] = completion.prompt_tokens  # only stock vLLM knows some models' layouts
        if thought and (parts := thought.split(completion.token_ids, opened, task.family.decode)):
            result["reasoning"], text = parts
            result["text"] = text and cut_at_stop(text, sampling.stop).strip()
            if text is None:
                raise _unfinished()
    if task.schema:
        try:
            check_answer(task.schema, completion.text)
        except RowError:
            if completion.finish_reason != "length":
                raise
            raise RowError("invalid_answer", "The answer's JSON was cut short: raise the task's max_tokens.") from None


async def _think(
    engine: Engine, task: Task, prompt: Prompt, sampling: Sampling, result: Answer
) -> tuple[Prompt, Sampling]:
    """The prompt with a whole thought after it, and what is left of the answer's tokens."""
    thought = task.family.thought
    assert thought and thought.markers
    opening, closing = thought.markers
    tokens = prompt.token_ids + (() if thought.is_open(prompt.token_ids) else (opening,))
    room = sampling.max_tokens - (len(tokens) - len(prompt.token_ids)) - len(thought.bridge) - task.answer_room
    thinking = replace(sampling, max_tokens=max(1, room), stop=(), stop_token=closing)
    completion = await engine.generate(replace(prompt, token_ids=tokens), thinking)
    _count(completion, result)
    result["reasoning"] = completion.text
    if room < 1 or completion.token_ids[-1] != closing:
        raise _unfinished()
    tokens += completion.token_ids + thought.bridge
    left = sampling.max_tokens - (len(tokens) - len(prompt.token_ids))
    return replace(prompt, token_ids=tokens), replace(sampling, max_tokens=left)


def _count(completion: Completion, result: Answer) -> None:
    result["finish_reason"] = completion.finish_reason
    result["completion_tokens"] += len(completion.token_ids)


def _unfinished() -> RowError:
    return RowError("unfinished_thought", "The model was still thinking: raise max_tokens, or set thinking to false.")
