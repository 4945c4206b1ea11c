"""Batch, graph and cache sizes, from the model, the card and the work. None changes an answer by more than rounding."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pipeline.engines.memory import state_bytes
from pipeline.records import MATCH_UNIT

if TYPE_CHECKING:
    from pipeline.engines.base import EngineSpec
    from pipeline.models.base import Family

_MIB = 1 << 20


def tuning(family: Family, spec: EngineSpec) -> dict[str, Any]:
    sequences = max_sequences(spec)
    settings: dict[str, Any] = {"max_num_seqs": sequences} | _prefix_cache(family, spec)
    if spec.device == "cpu":
        # Together these skip the warm-up, and the claim on most of the machine's memory.
        return settings | {"enforce_eager": True, "kv_cache_memory_bytes": _cpu_cache_bytes(family, spec)}
    return settings


def max_sequences(spec: EngineSpec) -> int:
    return spec.config.arguments.get("max_num_seqs", spec.sequences if spec.device == "gpu" else 32)


def _prefix_cache(family: Family, spec: EngineSpec) -> dict[str, Any]:
    """A recurrent layer's state is kept only where a prompt ends, and keeping it costs every request a further step."""
    given = spec.config.arguments.get("enable_prefix_caching")
    if not state_bytes(family) or spec.tapped_layers:
        return {}
    if not (spec.shares_prefixes if given is None else given):
        return {"enable_prefix_caching": False}
    # Requests go ahead of the primers, so that they find the state before later ones push it out.
    return {"enable_prefix_caching": True, "prefix_match_unit": MATCH_UNIT, "scheduling_policy": "priority"}


def _cpu_cache_bytes(family: Family, spec: EngineSpec) -> int:
    """Room for a full batch, up to 2 GiB, and always for two of the longest requests."""
    text = family.text_config
    heads = text.get("num_attention_heads") or 32
    head = text.get("head_dim") or text.get("hidden_size", 4096) // heads
    width = (text.get("num_key_value_heads") or heads) * head
    element = 4 if family.resolve_dtype("cpu") == "float32" else 2
    request = 2 * text.get("num_hidden_layers", 32) * width * element * spec.context_length
    return max(256 * _MIB, 2 * request, min(2048 * _MIB, request * max_sequences(spec)))
