"""The settings that let a task ask a row a second time: `retry` and `cascade`."""

from dataclasses import dataclass

from pipeline.config.fields import REQUIRED, setting
from pipeline.config.model import ModelConfig
from pipeline.errors import require

MAX_RETRIES = 8


@dataclass(frozen=True)
class Retry:
    """What one further attempt changes in the task's own settings."""

    max_tokens: int | None = setting(None, "answers", ge=1)
    """The most tokens in this attempt's answer."""
    temperature: float | None = setting(None, "answers", ge=0, le=2)
    """How random this attempt's sampling is."""
    repetition_penalty: float | None = setting(None, "answers", gt=0, le=2)
    """How strongly this attempt avoids tokens that have occurred before, where 1 means not at all."""

    def __post_init__(self) -> None:
        require(bool(self.changes), "Each entry of a task's retry must change something, such as max_tokens.")

    @property
    def changes(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Cascade:
    model: ModelConfig = setting(REQUIRED, "answers")  # noqa: RUF009
    """The small model that answers first, with the same keys as the job's `model`."""
    agreement: float = setting(0.97, "answers", always=True, gt=0, le=1)
    """The share of rows that must end with the answer that the task's own model would have given."""
    confidence: float = setting(0.95, "answers", always=True, gt=0, le=1)
    """How sure it must be that this share is reached."""
    sample: int = setting(500, "answers", always=True, ge=1, le=100_000)
    """How many random rows both models answer, to find out where the small one can be trusted."""

    def __post_init__(self) -> None:
        require(max(self.agreement, self.confidence) < 1, "A cascade's agreement and confidence must be below 1.")
        require(
            self.agreement**self.sample <= 1 - self.confidence,
            f"A cascade's sample of {self.sample:,} rows is too small to show an agreement of {self.agreement:g} "
            f"with a confidence of {self.confidence:g}, even if both models always agree: raise it.",
        )
