"""Everything that decides an answer, resolved once on the driver and sent to every task."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pipeline.errors import ConfigError
from pipeline.keys import hash_values
from pipeline.models import open_family
from pipeline.prompts import Prompter
from pipeline.stages.scan import scan_settings

if TYPE_CHECKING:
    from pipeline.job import Job
    from pipeline.models.base import Family
    from pipeline.records import Shard


@dataclass(frozen=True)
class Recipe:
    job: Job
    family: Family
    context_length: int  # the most that a prompt and its answer may take
    adapters: dict[str, str]  # identity to location
    task_adapters: dict[str, str | None]  # task to adapter identity
    choices: dict[str, list[tuple[int, ...]]]  # task to each choice's tokens

    @classmethod
    def resolve(cls, job: Job) -> Recipe:
        if job.model is None:
            raise ConfigError("The job names no model: pass --model or set model.name.")
        for name, task in job.tasks.items():
            Prompter(name, task)
        family = open_family(job.model)
        locations = {name: task.lora or job.model.lora for name, task in job.tasks.items()}
        identities = {where: family.open_adapter(where).identity for where in locations.values() if where}
        return cls(
            job,
            family,
            context_length=job.engine.max_context or family.context_length,
            adapters={identity: where for where, identity in identities.items()},
            task_adapters={name: identities[where] if where else None for name, where in locations.items()},
            choices={name: family.encode_choices(task.choices) for name, task in job.tasks.items() if task.choices},
        )

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What a finished output must share with a run that adds to it."""
        sample = self.family.encode_chat([{"role": "user", "content": [{"type": "text", "text": "?"}]}])
        return {
            "model": self._tower_settings | {"chat_template": hash_values(sample)},
            "media": {"background": self.job.media.background},
            "engine": self.job.engine.answer_settings,
            "tasks": {name: asdict(task) | {"lora": self.task_adapters[name]} for name, task in self.job.tasks.items()},
        }

    @property
    def _tower_settings(self) -> dict[str, Any]:
        family = self.family
        return {"weights": family.checkpoint.identity, "dtype": family.precision, **family.preprocessing}

    @cached_property
    def _tower_key(self) -> str:
        return hash_values(self._tower_settings)

    def embedding_key(self, media_key: str) -> str:
        return hash_values(self._tower_key, media_key)

    def task_key(self, task: str) -> str:
        """The part of a request key that all of a task's rows share."""
        choices = self.job.tasks[task].choices
        return hash_values(self._tower_key, self.settings["engine"], self.task_adapters[task], choices)

    @cached_property
    def _scan_key(self) -> str:
        return hash_values(scan_settings(self.job))

    @cached_property
    def _requests_key(self) -> str:
        return hash_values(self.settings, list(self.job.tasks), self.context_length)

    def scan_id(self, shard: Shard, limit: int | None = None) -> str:
        return hash_values(shard.name, shard.format, shard.version, self._scan_key, limit)

    def requests_id(self, scan_id: str) -> str:
        return hash_values(scan_id, self._requests_key)
