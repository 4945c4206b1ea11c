"""A job: every setting, as frozen records. docs/configuration.md is the reference."""

from dataclasses import dataclass, field
from typing import Literal

from pipeline.engines.config import EngineConfig
from pipeline.errors import ConfigError
from pipeline.media.config import MediaConfig
from pipeline.models.config import ModelConfig
from pipeline.sources.config import DedupeConfig, InputConfig

DEFAULT_TASK = "generated_text"


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise ConfigError(message)


@dataclass(frozen=True)
class OutputConfig:
    uri: str
    state: str | None = None  # where answers are kept, to share them between jobs
    keep_media: bool = False


@dataclass(frozen=True)
class EncoderConfig:
    mode: Literal["auto", "pool", "engine"] = "auto"
    replicas: int | tuple[int, int] = 1
    gpu_memory: float | None = None  # share of a card
    batch_tokens: int | None = None  # patches in one tower batch
    cache_mib: int = 128

    def __post_init__(self) -> None:
        low, high = self.replicas if isinstance(self.replicas, tuple) else (self.replicas, self.replicas)
        _require(1 <= low <= high, "encoder.replicas must be 1 or more, or a rising [min, max] pair.")
        _require(
            self.gpu_memory is None or 0 < self.gpu_memory <= 1,
            "encoder.gpu_memory must be above 0 and at most 1.",
        )
        _require(self.batch_tokens is None or self.batch_tokens > 0, "encoder.batch_tokens must be above 0.")
        _require(self.cache_mib >= 0, "encoder.cache_mib must be 0 or more.")


@dataclass(frozen=True)
class TaskConfig:
    prompt: str | None = None  # unset takes the prompt or conversation in the data
    system: str | None = None
    max_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    stop: tuple[str, ...] = ()
    choices: tuple[str, ...] | None = None
    lora: str | None = None

    def __post_init__(self) -> None:
        _require(self.max_tokens >= 1, "A task's max_tokens must be 1 or more.")
        _require(self.temperature >= 0, "A task's temperature must be 0 or more.")
        _require(0 < self.top_p <= 1, "A task's top_p must be above 0 and at most 1.")
        _require(self.top_k >= 0, "A task's top_k must be 0 (no limit) or more.")
        _require(all(self.stop), "A task's stop strings cannot be empty.")
        if self.choices is not None:
            _require(
                len(self.choices) >= 2 and all(choice.strip() for choice in self.choices),
                "A task's choices must be two or more, and none of them empty.",
            )
            _require(len(set(self.choices)) == len(self.choices), "A task's choices must all differ.")


@dataclass(frozen=True)
class RunConfig:
    update: bool = False  # redo an output whose settings differ
    retry_failed: bool = False
    max_error_rate: float = 1.0
    wave_shards: int = 256  # in the first wave; later ones grow
    partition_rows: int = 250_000  # requests in one shuffle partition
    queue_mib: int | None = None  # data between stages
    lease_seconds: float = 60.0
    gpu_wait_seconds: float = 1800.0

    def __post_init__(self) -> None:
        _require(0 <= self.max_error_rate <= 1, "run.max_error_rate must be from 0 to 1.")
        for name in ("wave_shards", "partition_rows", "queue_mib", "lease_seconds", "gpu_wait_seconds"):
            value = getattr(self, name)
            _require(value is None or value > 0, f"run.{name} must be above 0.")


@dataclass(frozen=True)
class Job:
    input: InputConfig
    output: OutputConfig | None = None
    model: ModelConfig | None = None
    media: MediaConfig = field(default_factory=MediaConfig)
    dedupe: DedupeConfig = field(default_factory=DedupeConfig)
    encoder: EncoderConfig = field(default_factory=EncoderConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)
    run: RunConfig = field(default_factory=RunConfig)
    tasks: dict[str, TaskConfig] = field(default_factory=lambda: {DEFAULT_TASK: TaskConfig()})

    def __post_init__(self) -> None:
        _require(bool(self.tasks), "tasks is empty: name at least one task, or pass --prompt.")
        taken = {"row_id", "source", "source_row", "media_keys", "error"}
        for name in self.tasks:
            _require(bool(name.strip()), "A task's name cannot be empty.")
            for column in (name, f"{name}_info"):
                _require(
                    column.lower() not in taken,
                    f"Task {name!r} would write the column {column!r} a second time: rename the task.",
                )
                taken.add(column.lower())

    @property
    def own_folders(self) -> list[str]:
        """Where the job writes, which is never part of its input."""
        return [uri for uri in (self.output.uri, self.output.state) if uri] if self.output else []
