"""Model families, chosen by the `model_type` in a checkpoint's config.json."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.errors import ConfigError, RowError

if TYPE_CHECKING:
    from pipeline.config.model import ModelConfig
    from pipeline.models.base import Family
    from pipeline.models.checkpoint import Checkpoint

ENTRY_POINT_GROUP = "mmpipe.families"

FAMILIES = {
    "pipeline.models.smolvlm.family:SmolVLM": ("idefics3", "smolvlm"),
    "pipeline.models.qwen3_5.family:Qwen35": ("qwen3_5", "qwen3_5_moe"),
    "pipeline.models.qwen3_vl.family:Qwen3VL": ("qwen3_vl", "qwen3_vl_moe"),
    "pipeline.models.qwen2_5_vl.family:Qwen25VL": ("qwen2_5_vl",),
    "pipeline.models.llama4.family:Llama4": ("llama4",),
    "pipeline.models.kimi_vl.family:KimiVL": ("kimi_vl",),
    "pipeline.models.inkling.family:Inkling": ("inkling_mm_model", "inkling_model", "inkling_text"),
}
FALLBACK = "pipeline.models.generic.family:Generic"


def open_family(config: ModelConfig) -> Family:
    """Resolve the checkpoint and check the settings against it. This fetches no weights."""
    from pipeline.models.checkpoint import Checkpoint

    family = _checked_family(Checkpoint.open(config.name, config.revision), config)
    _ = family.context_length  # worked out here, so that no worker has to
    return family


def family_at_hand(config: ModelConfig) -> Family | None:
    """The family, if opening it takes neither the network nor torch. Its identity leaves out the weights."""
    from pipeline.models.checkpoint import Checkpoint
    from pipeline.models.stores import store_at_hand
    from pipeline.models.tokenizer import needs_transformers

    store = store_at_hand(config.name, config.revision, "config.json", "model.name")
    if store is None or needs_transformers(checkpoint := Checkpoint(store), config.trust_remote_code):
        return None
    return _checked_family(checkpoint, config)


def _checked_family(checkpoint: Checkpoint, config: ModelConfig) -> Family:
    from pipeline.models.chat import turn

    family_class = _family_class(checkpoint.config.get("model_type", ""))
    try:
        family = family_class(checkpoint, config)
        # Each of these can fail on a damaged checkpoint, and here is better than in a worker.
        _ = family.encode_chat([turn("user", "Hello")]), family.stop_token_ids
        _ = family.states_context and family.context_length
    except RowError as error:
        raise ConfigError(f"{config.name} cannot take even a plain question. {error}") from error
    except KeyError as error:
        raise ConfigError(f"The configuration of {config.name} lacks {error}.") from error
    return family


def _family_class(model_type: str) -> type[Family]:
    from importlib.metadata import entry_points
    from pkgutil import resolve_name

    for entry in entry_points(group=ENTRY_POINT_GROUP, name=model_type):
        try:
            return entry.load()
        except (ImportError, AttributeError) as error:
            raise ConfigError(f"The installed family {entry.value} cannot be loaded: {error}") from error
    return resolve_name(next((path for path, types in FAMILIES.items() if model_type in types), FALLBACK))
