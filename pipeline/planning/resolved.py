"""Everything that decides an answer, resolved once on the driver and sent to every task."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pipeline.config.fields import changed_settings
from pipeline.errors import ConfigError
from pipeline.io.keys import hash_values
from pipeline.models import open_family
from pipeline.tasks.kinds import resolve_tasks
from pipeline.tasks.order import needs
from pipeline.tasks.prompts import TASKS
from pipeline.tasks.task import Task

if TYPE_CHECKING:
    from pipeline.config.engine import EngineConfig
    from pipeline.config.job import Job
    from pipeline.config.model import ModelConfig
    from pipeline.models.base import Family
    from pipeline.records import Shard

_FLOATS_AN_ANSWER = 256


def scan_settings(job: Job) -> dict[str, Any]:
    """The settings that name a stored index. Three of them keep the spelling that 0.1.0 gave them."""
    others = changed_settings(job.dedupe, "index") | changed_settings(job.output or {}, "index")
    return {
        "input": changed_settings(job.input, "index"),
        "media": changed_settings(job.media, "index") | {"background": list(job.media.background_rgb)},
        "dedupe": others.pop("by"),
        "looks": bool(others.pop("near")),
        "keep_media": False,
    } | others


def _refuse_long_context(engine: EngineConfig, family: Family) -> None:
    """A context that is stretched on purpose, as by YaRN, is left for the engine to judge."""
    asked, most = engine.max_context or 0, family.context_length
    rope = family.text_config.get("rope_scaling") or family.text_config.get("rope_parameters") or {}
    stretched = (
        rope.get("rope_type", rope.get("type")) in ("yarn", "linear", "dynamic")
        or engine.arguments.keys() & {"hf_overrides", "hf_config_path"}
        or os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() in ("1", "true")
    )
    if asked > most and not stretched:
        key = "context_length" if engine.context_length else "args.max_model_len"
        raise ConfigError(
            f"engine.{key} is {asked:,}, but {family.config.name} takes at most {most:,} tokens: lower it or remove it."
        )


def jobs_by_model(job: Job) -> list[Job]:
    """Each model with its tasks. One whose work ends early in the chain of tasks comes first, so few load twice."""
    depths: dict[str, int] = {}
    models: list[ModelConfig] = []
    deepest: dict[int, int] = {}
    for name, needed in needs(job.tasks).items():
        depths[name] = max((depths.get(other, 0) for other in needed), default=0)
        for model in job.models_of(name):
            depths[name] += 1
            models += [model] * (model not in models)
            deepest[models.index(model)] = max(depths[name], deepest.get(models.index(model), 0))
    parts = []
    for model in (models[place] for place in sorted(deepest, key=deepest.__getitem__)):
        tasks = {name: task for name, task in job.tasks.items() if model in job.models_of(name)}
        small = [name for name, task in tasks.items() if task.cascade and task.cascade.model == model]
        parts.append(replace(job, model=model, tasks=tasks | {name: replace(tasks[name], lora=None) for name in small}))
    return parts


@dataclass(frozen=True)
class ResolvedJob:
    job: Job
    model: Family | None  # None in a job that only dedupes
    tasks: dict[str, Task]
    parts: tuple[ResolvedJob, ...] = ()  # where tasks name models: a job for each model, in the order of their turns

    def __post_init__(self) -> None:
        if self.model and self.job.engine.max_context and self.model.states_context and not self.job.only_embeds:
            _refuse_long_context(self.job.engine, self.model)

    @classmethod
    def resolve(cls, job: Job, open_model: Callable[[ModelConfig], Family] | None = None) -> ResolvedJob:
        if job.only_dedupes:
            return cls(replace(job, tasks={}), None, {})
        open_model, parts = open_model or open_family, []
        for part in jobs_by_model(job):
            assert part.model
            family = open_model(part.model)
            parts.append(cls(part, family, resolve_tasks(part, family)))
        if [part.job.model for part in parts] == [job.model]:
            return parts[0]
        tasks = {
            name: next(part for part in parts if part.job.model == job.models_of(name)[-1]).tasks[name]
            for name in job.tasks
        }
        job = replace(job, model=job.model or next(iter(tasks.values())).family.config)
        assert job.model
        own = [part.family for part in parts if part.job.model == job.model]
        return cls(job, own[0] if own else open_model(job.model), tasks, tuple(parts))

    @property
    def models(self) -> tuple[ResolvedJob, ...]:
        """What encoders and engines are loaded for: a job with one model."""
        return self.parts or (self,)

    def askers(self, name: str) -> list[int]:
        """For each attempt at a task, its model's place in `models`."""
        configs = [part.job.model for part in self.models]
        places = [configs.index(model) for model in self.job.models_of(name)] if self.parts else [0]
        return places * (1 + len(self.job.tasks[name].retry))

    @cached_property
    def slot_models(self) -> list[int]:
        """For each of a row's requests, its model's place in `models`."""
        return [place for name, task in self.tasks.items() for place in self.askers(name) for _ in range(task.config.n)]

    @cached_property
    def needs(self) -> dict[str, set[str]]:
        return needs(self.job.tasks)

    def lineage(self, name: str) -> str:
        """A hash of all that decides a task's answers, the tasks that it reads among it."""
        names = {name}
        for _ in self.tasks:
            names = names.union(*(self.needs[own] for own in names))
        return hash_values(self.settings | {"tasks": [self.settings["tasks"][own] for own in sorted(names)]})

    @property
    def family(self) -> Family:
        if self.model is None:
            raise ConfigError("The job names no model: pass --model or set model.name.")
        return self.model

    @property
    def context_length(self) -> int:
        """The most that a prompt and its answer may take."""
        return self.job.engine.max_context or self.family.context_length

    @property
    def adapters(self) -> dict[str, str]:
        """Where each LoRA adapter is, by its identity."""
        tasks = self.tasks.values()
        return {task.adapter: task.config.lora or str(self.family.config.lora) for task in tasks if task.adapter}

    @property
    def generates(self) -> bool:
        return any(task.generates for task in self.tasks.values())

    @property
    def tapped_layers(self) -> frozenset[int]:
        return frozenset(layer for task in self.tasks.values() for layer in task.hidden_layers)

    @property
    def later_tokens(self) -> int:
        """How many more tokens than the first requests a later one may take, which is made from their answers."""
        tasks = self.tasks.values()
        if not any(task.config.retry or TASKS in task.prompter().variables for task in tasks):
            return 0
        configs = [task.config for task in tasks]
        return sum(max([own.max_tokens or 0, *(again.max_tokens or 0 for again in own.retry)]) for own in configs)

    @property
    def answer_weight(self) -> int:
        """How many text answers one row's answers are as large as. It sizes the partitions."""
        vectors = sum(task.vectors for task in self.tasks.values())
        return max(1, len(self.slot_models) + (vectors and vectors * self.family.hidden_size // _FLOATS_AN_ANSWER))

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What a finished output must share with a run that adds to it."""
        dedupe = self.job.dedupe
        settings: dict[str, Any] = {"media": changed_settings(self.job.media, "answers")}
        if dedupe.near or self.model is None:
            settings["dedupe"] = changed_settings(dedupe, "answers", "output")
        if self.model:
            sample = self.model.encode_chat([{"role": "user", "content": [{"type": "text", "text": "?"}]}])
            settings["model"] = self._encoder_settings | {"chat_template": hash_values(sample)}
            settings["engine"] = self.job.engine.answer_settings
        return settings | {"tasks": {name: self._task_settings(name) for name in self.tasks}}

    def _task_settings(self, name: str) -> dict[str, Any]:
        """A model is known by its weights, and not by where they lie."""
        settings, first, last = self.tasks[name].settings, *(self.models[self.askers(name)[end]] for end in (0, -1))
        for setting in ("model", "max_pixels", "max_tiles"):
            settings.pop(setting, None)
        if last.job.model != self.job.model:
            settings["model"] = last.settings["model"]
        if first is not last:
            settings["cascade"]["model"] = first.settings["model"]
        return settings

    @property
    def _encoder_settings(self) -> dict[str, Any]:
        family = self.family
        return {"weights": family.checkpoint.identity, "dtype": family.precision, **family.preprocessing}

    @cached_property
    def _encoder_key(self) -> str:
        return hash_values(self._encoder_settings)

    def embedding_key(self, media_key: str) -> str:
        return hash_values(self._encoder_key, media_key)

    def task_key(self, task: Task) -> str:
        """The part of a request key that all of a task's rows share."""
        return task.key(self._encoder_key, self.settings["engine"])

    @cached_property
    def _scan_key(self) -> str:
        return hash_values(scan_settings(self.job))

    @cached_property
    def _requests_key(self) -> str:
        contexts = [part.model and part.context_length for part in self.models]
        return hash_values(self.settings, list(self.tasks), *contexts)

    def scan_id(self, shard: Shard, limit: int | None = None) -> str:
        return hash_values(shard.name, shard.format, shard.version, self._scan_key, limit)

    def requests_id(self, scan_id: str) -> str:
        return hash_values(scan_id, self._requests_key)
