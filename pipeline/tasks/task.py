"""A task, resolved against its model once on the driver."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from pipeline.errors import ConfigError, RowError
from pipeline.io import storage
from pipeline.media import identify
from pipeline.records import EXAMPLE, StateSelection
from pipeline.tasks.prompts import Prompter
from pipeline.tasks.schema import normalise_schema

if TYPE_CHECKING:
    from pipeline.config.job import Job
    from pipeline.config.task import HiddenStatesConfig, TaskConfig
    from pipeline.models.base import Family
    from pipeline.records import MediaInfo

_TOO_FEW_TO_THINK = 256  # tokens; a model that thinks by default does so only when an answer may take more


@dataclass(frozen=True)
class Task:
    name: str
    config: TaskConfig
    family: Family  # with this task's thinking switch
    adapter: str | None  # its identity
    examples: list[list[tuple[MediaInfo, bytes]]]  # each example's media
    choices: list[tuple[int, ...]] | None = None  # each one's tokens
    schema: str | None = None  # normalised
    lead: tuple[int, ...] = ()  # what the chat puts between the prompt or thought and a schema's answer
    tap: StateSelection | None = None
    unthinking: Family | None = None  # writes the prompts whose answers have no room for a thought
    overlap: int = 0  # the prompt's last tokens, which `choices` or `lead` spell again

    @classmethod
    def resolve(cls, name: str, job: Job, family: Family) -> Task:
        config, setting = job.tasks[name], f"tasks.{name}"
        if not config.embedding:
            family.checkpoint.refuse_partial_weights()
        lora = None if config.embedding else config.lora or family.config.lora
        adapter = family.open_adapter(lora).identity if lora else None
        if config.thinking is not None:
            family = family.with_thinking(config.thinking, f"{setting}.thinking")
        if config.embedding and not (family.has_tower and family.kinds):
            raise ConfigError(f"{setting}.embedding needs a tower of mmpipe's, and {family.config.name} has none.")
        examples = [
            [_read_example(uri, job, family, f"{setting}.examples[{at}].media") for uri in example.media]
            for at, example in enumerate(config.examples or ())
        ]
        task = cls(name, config, family, adapter, examples)
        if config.hidden_states:
            return replace(task, tap=_tap(config.hidden_states, family, f"{setting}.hidden_states"))
        if config.choices is None and config.schema is None:
            return task if config.embedding else replace(task, unthinking=family.without_default_thinking())
        if config.thinking and not family.thought:
            raise ConfigError(f"{setting}.thinking cannot be true: mmpipe cannot tell where this model's thoughts end.")
        # After a thought, an answer starts as it would without one.
        plain = family.with_thinking(False, f"{setting}.thinking") if config.thinking else family
        task = replace(task, overlap=0 if config.thinking else family.chat.overlap)
        if config.schema is None:
            return replace(task, choices=plain.encode_choices(config.choices or ()))
        return replace(task, schema=normalise_schema(config.schema, f"{setting}.schema"), lead=plain.answer_lead)

    def family_for(self, max_tokens: int) -> Family:
        """The family whose chat writes the prompt for an answer of at most so many tokens."""
        return self.unthinking if self.unthinking and max_tokens <= _TOO_FEW_TO_THINK else self.family

    @property
    def undeclared_stops(self) -> list[int]:
        """Tokens that end this task's answers although the checkpoint does not list them. They go into its keys."""
        if not self.generates or self.choices or self.schema:
            return []
        return sorted(set(self.family.stop_token_ids) - set(self.family.declared_stop_token_ids))

    @property
    def example_media(self) -> list[MediaInfo]:
        return [info for example in self.examples for info, _ in example]

    @property
    def answer_room(self) -> int:
        """The fewest tokens that must be left for an answer."""
        return max(map(len, self.choices)) if self.choices else len(self.lead) + 1

    @property
    def generates(self) -> bool:
        return not (self.config.embedding or self.tap)

    @property
    def settings(self) -> dict[str, Any]:
        """As the manifest stores them. The output's columns follow from these alone."""
        values: dict[str, Any] = asdict(self.config) | {"lora": self.adapter, "schema": self.schema}
        for example, media in zip(values["examples"] or (), self.examples, strict=True):
            example["media"] = [info.key for info, _ in media]
        values["reasoning"] = True if self.generates and self.family.thought else None
        return {name: value for name, value in values.items() if value is not None}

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


def _tap(config: HiddenStatesConfig, family: Family, setting: str) -> StateSelection:
    count = family.text_config.get("num_hidden_layers", 0) + 1
    if not all(-count <= layer < count for layer in config.layers):
        raise ConfigError(f"{setting}.layers must be from {-count} to {count - 1} for {family.config.name}.")
    layers = tuple(layer % count - count for layer in config.layers)
    if config.marker is None:
        return StateSelection(layers, config.at)
    tokens = family.tokenizer.encode(config.marker)
    if len(tokens) != 1:
        raise ConfigError(f"{setting}.marker must be one token, and {config.marker!r} is {len(tokens)} to this model.")
    return StateSelection(layers, config.at, tokens[0])
