"""A job: every setting, as frozen records. docs/configuration.md is the reference."""

from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from typing import Any, Literal

from pipeline.config.engine import EngineConfig
from pipeline.config.input import DedupeConfig, InputConfig
from pipeline.config.media import MediaConfig
from pipeline.config.model import ModelConfig
from pipeline.config.task import TaskConfig
from pipeline.errors import require

DEFAULT_TASK = "generated_text"
MARK_COLUMNS = ("representative", "copies")


@dataclass(frozen=True)
class OutputConfig:
    uri: str
    state: str | None = None  # where answers are kept, to share them between jobs
    keep_media: bool = False
    max_removed: float = 0.5  # the share of the output's rows that one run may remove

    def __post_init__(self) -> None:
        require(0 <= self.max_removed <= 1, "output.max_removed is a share of the rows, from 0 to 1.")


@dataclass(frozen=True)
class EncoderConfig:
    mode: Literal["auto", "pool", "engine"] = "auto"
    replicas: int | tuple[int, int] = 1
    gpu_memory: float | None = None  # share of a card
    batch_tokens: int | None = None  # patches in one tower batch
    cache_mib: int = 128

    def __post_init__(self) -> None:
        low, high = self.replicas if isinstance(self.replicas, tuple) else (self.replicas, self.replicas)
        require(1 <= low <= high, "encoder.replicas must be 1 or more, or a rising [min, max] pair.")
        require(
            self.gpu_memory is None or 0 < self.gpu_memory <= 1,
            "encoder.gpu_memory must be above 0 and at most 1.",
        )
        require(self.batch_tokens is None or self.batch_tokens > 0, "encoder.batch_tokens must be above 0.")
        require(self.cache_mib >= 0, "encoder.cache_mib must be 0 or more.")

    def cards(self, encoders: int) -> int:
        """The GPUs that this many encoders take when no engine shares them."""
        return -(-encoders // int(1 / (self.gpu_memory or 1)))


@dataclass(frozen=True)
class RunConfig:
    update: bool = False  # redo an output whose settings differ
    retry_failed: bool = False
    watch_media: bool = True  # notice when a file that a row points at is replaced
    max_error_rate: float = 1.0
    wave_shards: int | None = None  # in the first wave; later ones grow. Unset follows the CPUs
    partition_rows: int = 250_000  # requests in one shuffle partition
    queue_mib: int | None = None  # data between stages
    lease_seconds: float = 60.0
    gpu_wait_seconds: float = 1800.0

    def __post_init__(self) -> None:
        require(0 <= self.max_error_rate <= 1, "run.max_error_rate must be from 0 to 1.")
        for name in ("wave_shards", "partition_rows", "queue_mib", "lease_seconds", "gpu_wait_seconds"):
            value = getattr(self, name)
            require(value is None or value > 0, f"run.{name} must be above 0.")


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
        require(bool(self.tasks) or self.only_dedupes, "tasks is empty: name at least one task, or pass --prompt.")
        taken = {"row_id", "source", "source_row", "media_keys", "error", *(MARK_COLUMNS if self.marks_copies else ())}
        for name in self.tasks:
            require(bool(name.strip()), "A task's name cannot be empty.")
            for column in (name, f"{name}_info"):
                require(
                    column.lower() not in taken,
                    f"Task {name!r} would write the column {column!r} a second time: rename the task.",
                )
                taken.add(column.lower())

    @property
    def only_dedupes(self) -> bool:
        return self.model is None and self.tasks in ({}, {DEFAULT_TASK: TaskConfig()})

    @property
    def only_embeds(self) -> bool:
        return bool(self.tasks) and all(task.embedding for task in self.tasks.values())

    @property
    def marks_copies(self) -> bool:
        return self.only_dedupes or self.dedupe.near is not None

    @property
    def own_folders(self) -> list[str]:
        """Where the job writes, which is never part of its input."""
        return [uri for uri in (self.output.uri, self.output.state) if uri] if self.output else []


def changed_settings(value: Any) -> Any:
    """A job or a part of it as plain values, without the settings that are at their defaults."""
    if isinstance(value, dict):
        return {key: changed_settings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(changed_settings, value))
    if not is_dataclass(value):
        return value
    defaults = {
        own.name: own.default if own.default_factory is MISSING else own.default_factory() for own in fields(value)
    }
    return {name: changed_settings(item) for name, item in vars(value).items() if item != defaults[name]}
