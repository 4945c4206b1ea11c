"""A job: every setting, as frozen records."""

from dataclasses import dataclass, field, replace
from typing import Literal

from pipeline.config.engine import EngineConfig, check_replicas
from pipeline.config.fields import REQUIRED, setting
from pipeline.config.input import DedupeConfig, InputConfig
from pipeline.config.media import MediaConfig
from pipeline.config.model import ModelConfig
from pipeline.config.run import RunConfig
from pipeline.config.task import TaskConfig
from pipeline.errors import ConfigError, require

DEFAULT_TASK = "generated_text"
MARK_COLUMNS = ("representative", "copies")


@dataclass(frozen=True)
class OutputConfig:
    uri: str = setting(REQUIRED, "nothing")
    """The folder to write Parquet files to, which must be empty or hold an earlier run's output."""
    state: str | None = setting(None, "nothing")
    """The folder that keeps the answers in place of `OUTPUT/_state`, so that jobs which name it share them."""
    keep_media: bool = setting(False, "index", always=True)
    """Copy the bytes of each row's images and audio into the output."""
    max_removed: float = setting(0.5, "nothing", ge=0, le=1)
    """The share of the output's rows that one run may remove because they have left the input."""


@dataclass(frozen=True)
class EncoderConfig:
    mode: Literal["auto", "pool", "engine"] = setting("auto", "nothing")
    """Whether the vision encoder runs in a `pool` of workers of its own or inside each `engine`."""
    replicas: int | tuple[int, int] = setting(1, "nothing")
    """How many encoders to run, or `[min, max]` to autoscale."""
    gpu_memory: float | None = setting(None, "nothing", gt=0, le=1)
    """Each encoder's share of a GPU, where the default is a whole GPU or what an engine on the same GPU leaves."""
    batch_tokens: int | None = setting(None, "nothing", ge=1)
    """The most image patches that an encoder takes in one batch, where the default depends on the model."""
    cache_mib: int = setting(128, "nothing", ge=0)
    """How many MiB of embeddings each encoder keeps, for rows that share some but not all of their images."""

    def __post_init__(self) -> None:
        check_replicas(self.replicas, "encoder")

    def cards(self, encoders: int) -> int:
        """The GPUs that this many encoders take when no engine shares them."""
        return -(-encoders // int(1 / (self.gpu_memory or 1)))


@dataclass(frozen=True)
class Job:
    input: InputConfig
    """Which rows to read, and how."""
    output: OutputConfig | None = None
    """Where the results go."""
    model: ModelConfig | None = None
    """The model, and the size of the images that it sees."""
    media: MediaConfig = field(default_factory=MediaConfig)
    """How images and audio are decoded, and the limits on their size."""
    dedupe: DedupeConfig = field(default_factory=DedupeConfig)
    """How copies of a picture are found."""
    encoder: EncoderConfig = field(default_factory=EncoderConfig)
    """The workers that run the model's vision or audio encoder."""
    engine: EngineConfig = field(default_factory=EngineConfig)
    """The workers that run the language model."""
    run: RunConfig = field(default_factory=RunConfig)
    """How a run treats earlier results and failures, and how it divides its work."""
    tasks: dict[str, TaskConfig] = field(default_factory=lambda: {DEFAULT_TASK: TaskConfig()})
    """What to ask of each row, where each task's name becomes a column of the output."""

    def __post_init__(self) -> None:
        require(bool(self.tasks) or self.only_dedupes, "tasks is empty: name at least one task, or pass --prompt.")
        taken = {"row_id", "source", "source_row", "media_keys", "error", *(MARK_COLUMNS if self.marks_copies else ())}
        taken |= {"media_info"} if self.media.measure else set()
        for name in self.tasks:
            require(bool(name.strip()), "A task's name cannot be empty.")
            for column in (name, f"{name}_info"):
                require(
                    column.lower() not in taken,
                    f"Task {name!r} would write the column {column!r} a second time: rename the task.",
                )
                taken.add(column.lower())

    def models_of(self, name: str) -> list[ModelConfig]:
        """The models that may answer a task, in the order in which they are asked."""
        task = self.tasks[name]
        if not (model := task.model or self.model):
            raise ConfigError("The job names no model: pass --model or set model.name.")
        model = replace(
            model, max_pixels=task.max_pixels or model.max_pixels, max_tiles=task.max_tiles or model.max_tiles
        )
        if not task.cascade:
            return [model]
        require(task.cascade.model != model, f"tasks.{name}.cascade.model is the task's own model: name a smaller one.")
        return [task.cascade.model, model]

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
