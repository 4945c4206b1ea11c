"""The `model` section of a job."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pipeline.errors import ConfigError

SIZE_SETTINGS = ("min_pixels", "max_pixels", "max_tiles")


@dataclass(frozen=True)
class ModelConfig:
    name: str
    revision: str | None = None
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    lora: str | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    max_tiles: int | None = None
    trust_remote_code: bool = False
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not self.name.strip():
            raise ConfigError("model.name is empty: give a hub id, a folder or a bucket.")
        for name in SIZE_SETTINGS:
            value = getattr(self, name)
            if value is not None and value < 1:
                raise ConfigError(f"model.{name} must be 1 or more.")
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ConfigError("model.min_pixels cannot be above model.max_pixels.")
