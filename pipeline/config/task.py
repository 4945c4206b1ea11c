"""One entry of a job's `tasks` section."""

from dataclasses import dataclass
from typing import Any, Literal

from pipeline.config.coordinates import Coordinates
from pipeline.config.fields import REQUIRED, setting
from pipeline.config.model import ModelConfig
from pipeline.config.steps import MAX_RETRIES, Cascade, Retry
from pipeline.errors import require

_MAX_CHOICES = 5_000


@dataclass(frozen=True)
class Example:
    """One question and its answer, shown to the model before each row."""

    prompt: str = setting(REQUIRED, "answers")
    """The example's question, as plain text and not a template."""
    answer: str = setting(REQUIRED, "answers")
    """The answer that the model should give to that question."""
    media: tuple[str, ...] = setting((), "answers", always=True)
    """The image or audio files that the question is about, which may be local or in a bucket."""


@dataclass(frozen=True)
class HiddenStatesConfig:
    layers: tuple[int, ...] = setting((-1,), "answers", always=True)
    """The layers to read, where 0 is the input embeddings and -1 is the last layer after its norm."""
    at: Literal["last", "marker", "all"] = setting("last", "answers", always=True)
    """Whether to read at the prompt's `last` token, at each `marker` token, or at `all` tokens."""
    marker: str | None = setting(None, "answers", always=True)
    """The text of the one token to read at, when `at` is `marker`."""

    def __post_init__(self) -> None:
        require(bool(self.layers), "A task's hidden_states.layers cannot be empty.")
        require(
            (self.at == "marker") == bool(self.marker),
            "A task's hidden_states takes a marker when, and only when, `at` is marker.",
        )


@dataclass(frozen=True)
class TaskConfig:
    prompt: str | None = setting(None, "answers")
    """What to ask of each row, as a Jinja template over its columns, in place of any prompt that the row holds."""
    system: str | None = setting(None, "answers")
    """The system message, as a Jinja template, in place of any that the row holds."""
    examples: tuple[Example, ...] | None = setting(None, "answers")
    """Questions and answers that the model is shown before each row."""
    thinking: bool | None = setting(None, "answers")
    """Whether the model reasons before it answers, which its chat template decides if `max_tokens` is above 256."""
    max_tokens: int = setting(256, "answers", always=True, ge=1)
    """The most tokens in an answer, which is lowered for a row whose prompt leaves less room in the context."""
    temperature: float = setting(0.0, "answers", always=True, ge=0, le=2)
    """How random the sampling is, where 0 always takes the likeliest token."""
    top_p: float = setting(1.0, "answers", always=True, gt=0, le=1)
    """Sample only from the likeliest tokens whose probabilities add up to this."""
    top_k: int = setting(0, "answers", always=True, ge=0)
    """Sample only from this many of the likeliest tokens, where 0 means no limit."""
    seed: int = setting(0, "answers", always=True)
    """The seed that makes random sampling repeatable."""
    n: int = setting(1, "answers", always=True, ge=1, le=1000)
    """How many answers to sample for each row, where more than one needs a temperature and gives a list."""
    stop: tuple[str, ...] = setting((), "answers", always=True)
    """The answer ends at the first of these strings."""
    choices: tuple[str, ...] | None = setting(None, "answers")
    """The labels that the model must choose one of."""
    schema: dict[str, Any] | None = setting(None, "answers")  # noqa: RUF009
    """A JSON Schema that the answer must follow, which also gives the output column its type."""
    hidden_states: HiddenStatesConfig | None = setting(None, "answers")  # noqa: RUF009
    """Return the language model's hidden states for the prompt, in place of an answer."""
    embedding: bool = setting(False, "answers", always=True)
    """Return the vision or audio encoder's mean embedding of the row's media, without running the language model."""
    lora: str | None = setting(None, "answers")
    """The LoRA adapter for this task, in place of `model.lora`."""
    when: str | None = setting(None, "answers")
    """Ask only the rows that meet this condition, such as `tasks.kind == 'Receipt'`, and skip the others."""
    retry: tuple[Retry, ...] = setting((), "answers")
    """Further attempts for an answer that was cut off, looped or failed its schema, each with what it changes."""
    model: ModelConfig | None = setting(None, "answers")  # noqa: RUF009
    """The model for this task, in place of the job's and with the same keys."""
    max_pixels: int | None = setting(None, "answers", ge=1)
    """Larger images are scaled down to this many pixels for this task, in place of `model.max_pixels`."""
    max_tiles: int | None = setting(None, "answers", ge=1)
    """The most tiles that an image is cut into for this task, in place of `model.max_tiles`."""
    cascade: Cascade | None = setting(None, "answers")  # noqa: RUF009
    """Let a small model make the choice first, and ask this task's own model only where the small one is unsure."""
    repetition_penalty: float = setting(1.0, "answers", gt=0, le=2)
    """Above 1, this makes the tokens that the prompt or the answer already holds less likely, at any temperature."""
    confidence: bool = setting(False, "answers")
    """Add to `NAME_info` how sure the model was of its text, or of each value in a schema's answer."""
    coordinates: Coordinates | None = setting(None, "output")  # noqa: RUF009
    """Give the boxes and points of a schema's answer in the pixels of the original picture."""

    def __post_init__(self) -> None:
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
        require(not self.retry or kinds in ([], ["schema"]), f"A task with {''.join(kinds)} takes no retry.")
        require(
            not self.confidence or kinds in ([], ["schema"]),
            f"A task with {''.join(kinds)} takes no confidence, which is for text and schemas. "
            "Choices always come with their probabilities.",
        )
        require(self.coordinates is None or kinds == ["schema"], "A task with coordinates needs a schema.")
        require(len(self.retry) <= MAX_RETRIES, f"A task's retry lists at most {MAX_RETRIES} attempts.")
        require(self.cascade is None or kinds == ["choices"], "A task with a cascade needs choices.")
        if self.embedding:
            for name in ("prompt", "system", "examples", "thinking", "lora"):
                require(
                    getattr(self, name) is None,
                    f"An embedding task runs only the encoder, so it takes no {name}.",
                )
