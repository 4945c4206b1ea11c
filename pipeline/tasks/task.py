"""The interface of a kind of task. `kinds.py` lists the kinds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from pipeline.config.fields import changed_settings
from pipeline.errors import ConfigError, RowError
from pipeline.io import storage
from pipeline.io.keys import hash_values
from pipeline.media import identify
from pipeline.records import EXAMPLE
from pipeline.tasks.prompts import Prompter

if TYPE_CHECKING:
    import pyarrow as pa

    from pipeline.config.job import Job
    from pipeline.config.task import TaskConfig
    from pipeline.engines.base import Engine
    from pipeline.models.base import Family
    from pipeline.records import Answer, MediaInfo, Prompt, Request

Settings = Mapping[str, Any]  # as Task.settings

_TOO_FEW_TO_THINK = 256  # tokens; a model that thinks by default does so only when an answer may take more


class Task(ABC):
    """A task, resolved against its model once on the driver. The static methods need no model."""

    has_prompt: ClassVar[bool] = True  # False if the language model is not asked at all
    generates: ClassVar[bool] = True  # False if the answers are vectors, which nobody reads as text
    constrained: ClassVar[bool] = False  # whether the answer must take a set form
    guided: ClassVar[bool] = False  # whether the engine needs a grammar for that

    uses_sampling = False  # whether max_tokens, temperature and the like apply
    answer_room = 1  # the fewest tokens that must be left for an answer
    overlap = 0  # the prompt's last tokens, which the start of the answer spells again
    engine_calls = 1  # how often one prompt goes to the engine
    vectors = 0  # about how many an answer holds
    hidden_layers: Sequence[int] = ()  # those whose states it reads
    undeclared_stops: Sequence[int] = ()  # tokens that end its answers although the checkpoint does not list them
    unthinking: Family | None = None  # writes the prompts whose answers have no room for a thought

    def __init__(self, name: str, job: Job, family: Family) -> None:
        self.name = name
        self.config = config = job.tasks[name]
        self.adapter: str | None = None  # its identity
        if self.has_prompt:
            family.checkpoint.refuse_partial_weights()
            if lora := config.lora or family.config.lora:
                self.adapter = family.open_adapter(lora).identity
        if config.thinking is not None:
            family = family.with_thinking(config.thinking, f"tasks.{name}.thinking")
        self.family = family
        self.examples = [
            [_read_example(uri, job, family, f"tasks.{name}.examples[{at}].media") for uri in example.media]
            for at, example in enumerate(config.examples or ())
        ]

    @staticmethod  # noqa: B027
    def check(name: str, config: TaskConfig) -> None:
        """Raise ConfigError for settings that no model could answer."""

    def key(self, encoder_key: str, engine_settings: object) -> str:
        """The part of a request key that all of the task's rows share."""
        key = hash_values(encoder_key, engine_settings, self.adapter, self.key_settings())
        return hash_values(key, self.undeclared_stops) if self.undeclared_stops else key

    def key_settings(self) -> dict[str, Any]:
        """What decides this kind's answers, besides the model, the prompt and the sampling."""
        return {}

    @abstractmethod
    async def fill(self, answer: Answer, engine: Engine, prompt: Prompt, request: Request) -> None:
        """Ask the engine, and write into `answer`. What is written before a RowError may be kept."""

    @staticmethod
    @abstractmethod
    def column(settings: Settings, answers: pa.Table) -> pa.Array:
        """The values of the output column NAME, one for each answer."""

    @staticmethod
    def info_fields(settings: Settings, answers: pa.Table) -> dict[str, pa.Array]:
        """What this kind adds to the output column NAME_info, one value for each answer."""
        return {}

    @staticmethod
    def labels(settings: Settings) -> Sequence[str] | None:
        """The answers that the report counts: these, any that recur if it is empty, or none if it is None."""
        return None

    @property
    def settings(self) -> dict[str, Any]:
        """As the manifest stores them. The output's columns follow from these alone."""
        values: dict[str, Any] = changed_settings(self.config, "answers", "output") | {"lora": self.adapter}
        for example, media in zip(values.get("examples", ()), self.examples, strict=True):
            example["media"] = [info.key for info, _ in media]
        values["reasoning"] = True if self.generates and self.family.thought else None
        return {name: value for name, value in values.items() if value is not None}

    @property
    def example_media(self) -> list[MediaInfo]:
        return [info for example in self.examples for info, _ in example]

    def family_for(self, max_tokens: int) -> Family:
        """The family whose chat writes the prompt for an answer of at most so many tokens."""
        return self.unthinking if self.unthinking and max_tokens <= _TOO_FEW_TO_THINK else self.family

    def prompter(self) -> Prompter:
        return Prompter(self.name, self.config, [[info.kind for info, _ in media] for media in self.examples])


def _read_example(uri: str, job: Job, family: Family, setting: str) -> tuple[MediaInfo, bytes]:
    try:
        data = storage.read_head(storage.absolute(uri), job.media.max_bytes + 1)
        info = identify(data, job.media, job.dedupe.by)
        if info.kind not in family.kinds:
            raise RowError("unsupported_media", f"{family.config.name} takes no {info.kind}")
        family.layout(info)
    except (OSError, RowError) as error:
        reason = "it does not exist" if isinstance(error, FileNotFoundError) else str(error).rstrip(".")
        raise ConfigError(f"{setting} names {storage.redact(uri)}, which cannot be used: {reason}.") from None
    return replace(info, staged=EXAMPLE), data
