"""Batch, graph and cache sizes, from the model, the card and the work. None changes an answer by more than rounding."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pipeline.engines.memory import card_bytes, weight_bytes
from pipeline.records import PRIMED_UNIT

if TYPE_CHECKING:
    from pipeline.engines.base import EngineSpec
    from pipeline.models.base import Family

PRIMER = "mmpipe_primer"  # marks one among a request's extra arguments

_MIB, _GIB = 1 << 20, 1 << 30
_LARGE_CARD, _SMALL_CARD_SEQUENCES = 70 * _GIB, 256  # where vLLM draws the line
_WORKING_BYTES = 4 * _GIB  # beside the weights and the cache: CUDA's context, activations, logits and graphs
_LEAST_SEQUENCES = 8
# A running request's share of the cache, in recurrent states: its own and a page of keys, and then its primer's too.
_STATES, _PRIMED_STATES = 1.5, 2.4
_PRIMED_STEP_TOKENS = 8192  # half of vLLM's, so that the few requests in flight still fill several steps
_CPU_BLOCK = 32  # tokens, the fewest that its attention takes. The cache holds whole blocks, of 128 by default
_GRAPH_ARGUMENTS = frozenset(
    {"compilation_config", "cudagraph_capture_sizes", "max_cudagraph_capture_size", "speculative_config"}
)


def sized(family: Family, spec: EngineSpec) -> EngineSpec:
    """With as many sequences as this node's card can hold."""
    if spec.device == "cpu":
        return spec
    card = card_bytes()
    sequences = spec.sequences if card and card >= _LARGE_CARD else _SMALL_CARD_SEQUENCES
    sequences = min(sequences, spec.config.arguments.get("max_num_batched_tokens", sequences))
    if card and (state := family.state_bytes):
        tensor, pipeline = spec.config.ranks
        each = state * (_PRIMED_STATES if wants_primers(family, spec) else _STATES) / (tensor * pipeline)
        sequences = min(sequences, max(_LEAST_SEQUENCES, int(_cache_bytes(family, spec, card) / each) // 8 * 8))
    return replace(spec, sequences=sequences)


def tuning(family: Family, spec: EngineSpec) -> dict[str, Any]:
    spec = sized(family, spec)
    settings: dict[str, Any] = {"max_num_seqs": max_sequences(spec)}
    if primed := wants_primers(family, spec):
        settings |= {"enable_prefix_caching": True, "prefix_match_unit": PRIMED_UNIT, "scheduling_policy": "priority"}
    elif family.state_bytes and family.has_tower:  # with nothing to share, saving states only costs
        settings["enable_prefix_caching"] = False
    if spec.device == "cpu":
        if spec.shares_prefixes and not family.state_bytes and "kv_lora_rank" not in family.text_config:
            settings["block_size"] = _CPU_BLOCK  # recurrent layers and latent attention set their own
        # Together these skip the warm-up, and the claim on most of the machine's memory.
        return settings | {"enforce_eager": True, "kv_cache_memory_bytes": _cpu_cache_bytes(family, spec)}
    if primed:
        settings["max_num_batched_tokens"] = max(_PRIMED_STEP_TOKENS, max_sequences(spec))
    if spec.engines_on_gpu > 1 and (card := card_bytes()):
        # vLLM would measure what is free while the others load, and count their memory as its own.
        settings["kv_cache_memory_bytes"] = max(_GIB, _cache_bytes(family, spec, card))
    if _GRAPH_ARGUMENTS.isdisjoint(spec.config.arguments):
        settings["compilation_config"] = {"cudagraph_capture_sizes": _graph_sizes(max_sequences(spec))}
    return settings


def max_sequences(spec: EngineSpec) -> int:
    return spec.config.arguments.get("max_num_seqs", spec.sequences if spec.device == "gpu" else 32)


def wants_primers(family: Family, spec: EngineSpec) -> bool:
    """vLLM keeps a recurrent layer's state only where a prompt ends, so a shared prefix must be a prompt of its own."""
    caches = spec.config.arguments.get("enable_prefix_caching", spec.shares_prefixes)
    # Only vLLM knows how long the media of a model without a family are, so such a model keeps vLLM's own cache.
    return bool(caches and family.state_bytes and family.has_tower and not spec.tapped_layers)


def _graph_sizes(sequences: int) -> list[int]:
    """Up to a full batch, where vLLM's own stop at 512, and fewer of them, since each adds to the start."""
    sizes = [1, 4, 8, 16, 32, 48, *range(64, 256, 32), *range(256, sequences, 64)]
    return [*(size for size in sizes if size < sequences), sequences]


def _cache_bytes(family: Family, spec: EngineSpec, card: int) -> int:
    """On each GPU."""
    if given := spec.config.arguments.get("kv_cache_memory_bytes"):
        return given
    tensor, pipeline = spec.config.ranks
    weights = weight_bytes(family) / (tensor * pipeline) * (0.6 if spec.config.fp8 else 1)
    return int(card * spec.gpu_memory - weights - _WORKING_BYTES)


def _cpu_cache_bytes(family: Family, spec: EngineSpec) -> int:
    """Room for a full batch, up to 2 GiB, and always for two of the longest requests."""
    text = family.text_config
    heads = text.get("num_attention_heads") or 32
    head = text.get("head_dim") or text.get("hidden_size", 4096) // heads
    width = (text.get("num_key_value_heads") or heads) * head
    element = 4 if family.resolve_dtype("cpu") == "float32" else 2
    request = 2 * text.get("num_hidden_layers", 32) * width * element * spec.context_length
    return max(256 * _MIB, 2 * request, min(2048 * _MIB, request * max_sequences(spec)))
