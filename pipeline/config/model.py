"""The `model` section of a job."""

from dataclasses import dataclass
from typing import Any, Literal

from pipeline.config.fields import REQUIRED, setting
from pipeline.errors import ConfigError

SIZE_SETTINGS = ("min_pixels", "max_pixels", "max_tiles")


@dataclass(frozen=True)
class ModelConfig:
    name: str = setting(REQUIRED, "answers")
    """The model to run: a Hugging Face id, a local folder, or a folder in a bucket."""
    revision: str | None = setting(None, "answers")
    """The branch, tag or commit of a Hugging Face model, which is `main` when it is not set."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = setting("auto", "answers")
    """The floating-point type that the model computes in."""
    lora: str | None = setting(None, "answers")
    """The LoRA adapter for every task that does not name its own."""
    min_pixels: int | None = setting(None, "answers", ge=1)
    """Smaller images are scaled up to this many pixels, and the default depends on the model."""
    max_pixels: int | None = setting(None, "answers", ge=1)
    """Larger images are scaled down to this many pixels, and the default depends on the model."""
    max_tiles: int | None = setting(None, "answers", ge=1)
    """The most tiles that an image is cut into, for the models that cut images up, where 1 turns tiling off."""
    trust_remote_code: bool = setting(False, "nothing")
    """Allow the Python code that comes with the model to run."""
    chat_template_kwargs: dict[str, Any] = setting(dict, "answers")  # noqa: RUF009
    """Extra variables for the model's chat template."""

    def __post_init__(self) -> None:
        if not self.name.strip():
            raise ConfigError("model.name is empty: give a hub id, a folder or a bucket.")
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ConfigError("model.min_pixels cannot be above model.max_pixels.")
