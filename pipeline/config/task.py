"""One entry of a job's `tasks` section."""

from dataclasses import dataclass
from typing import Any, Literal

from pipeline.errors import require

_MAX_CHOICES = 5_000


@dataclass(frozen=True)
class Example:
    """One question and its answer, shown to the model before each row."""

    prompt: str
    answer: str
    media: tuple[str, ...] = ()  # files, local or in a bucket


@dataclass(frozen=True)
class HiddenStatesConfig:
    layers: tuple[int, ...] = (-1,)  # 0 is the embeddings, and -1 the last layer after its norm
    at: Literal["last", "marker", "all"] = "last"
    marker: str | None = None

    def __post_init__(self) -> None:
        require(bool(self.layers), "A task's hidden_states.layers cannot be empty.")
        require(
            (self.at == "marker") == bool(self.marker),
            "A task's hidden_states takes a marker when, and only when, `at` is marker.",
        )


@dataclass(frozen=True)
class TaskConfig:
    """A later setting must default to None, which stored settings and keys leave out."""

    prompt: str | None = None  # unset takes the prompt or conversation in the data
    system: str | None = None
    examples: tuple[Example, ...] | None = None
    thinking: bool | None = None  # unset leaves it to the chat template, if max_tokens is above its default
    max_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    n: int = 1
    stop: tuple[str, ...] = ()
    choices: tuple[str, ...] | None = None
    schema: dict[str, Any] | None = None
    hidden_states: HiddenStatesConfig | None = None
    embedding: bool = False
    lora: str | None = None

    def __post_init__(self) -> None:
        require(self.max_tokens >= 1, "A task's max_tokens must be 1 or more.")
        require(0 <= self.temperature <= 2, "A task's temperature must be from 0 to 2.")  # vLLM's range
        require(0 < self.top_p <= 1, "A task's top_p must be above 0 and at most 1.")
        require(self.top_k >= 0, "A task's top_k must be 0 (no limit) or more.")
        require(1 <= self.n <= 1000, "A task's n must be from 1 to 1000.")
        require(all(self.stop), "A task's stop strings cannot be empty.")
        if self.choices is not None:
            require(
                len(self.choices) >= 2 and all(choice.strip() for choice in self.choices),
                "A task's choices must be two or more, and none of them empty.",
            )
            require(
                len(self.choices) <= _MAX_CHOICES,
                f"A task has {len(self.choices):,} choices, and the limit is {_MAX_CHOICES:,}: "
                "give it a schema with an enum instead.",
            )
            require(len(set(self.choices)) == len(self.choices), "A task's choices must all differ.")
        kinds = [name for name in ("choices", "schema", "hidden_states") if getattr(self, name) is not None]
        kinds += ["embedding"] * self.embedding
        require(len(kinds) < 2, f"A task cannot have both {' and '.join(kinds[:2])}: make them two tasks.")
        if self.n > 1:
            require(kinds in ([], ["schema"]), f"A task with {''.join(kinds)} has one answer, so n must be 1.")
            require(self.temperature > 0, "A task with n above 1 needs a temperature above 0, or all are the same.")
        require(self.schema is None or not self.stop, "A task with a schema takes no stop strings: they would cut it.")
        if self.embedding:
            for name in ("prompt", "system", "examples", "thinking", "lora"):
                require(getattr(self, name) is None, f"An embedding task runs only the tower, so it takes no {name}.")
