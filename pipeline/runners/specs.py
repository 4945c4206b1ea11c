"""What an engine is loaded for: as little as its work needs, or with room for work that is still to come."""

from collections.abc import Sequence
from dataclasses import replace

from pipeline.engines.base import EngineSpec
from pipeline.planning.placement import Placement
from pipeline.planning.resolved import ResolvedJob
from pipeline.stages.group import Work

_UNKNOWN_MEDIA_TOKENS = 16384  # for a model whose layouts only vLLM knows
_CONTEXT, _MEDIA = 8192, 8  # room for later prompts, so that few of them load the engine again
_WORTH_SHARING = 0.1  # of the prompt tokens


def engine_spec(resolved: ResolvedJob, placement: Placement, work: Sequence[Work] = ()) -> EngineSpec:
    max_media = max((part.max_media for part in work), default=1)
    needed = max((part.longest for part in work), default=resolved.context_length)
    max_media_tokens = max((part.max_media_tokens for part in work), default=1)
    if not resolved.family.has_tower or resolved.family.was_generic:  # an index may count an image as one token
        needed += max_media * (max_media_tokens if placement.encoders else _UNKNOWN_MEDIA_TOKENS)
    config = resolved.job.engine
    return EngineSpec(
        config,
        placement.backend,
        placement.device,
        embedded=placement.encoders is not None,
        context_length=config.max_context or min(max(needed, 2), resolved.context_length),
        max_media=max_media,
        max_media_tokens=max_media_tokens,
        gpu_memory=placement.engines.memory or EngineSpec.gpu_memory,
        spans_nodes=placement.spans_nodes,
        adapters=resolved.adapters,
        guided=any(task.guided for task in resolved.tasks.values()),
        generates=resolved.generates,
        tapped_layers=resolved.tapped_layers,
        shares_prefixes=_shares_prefixes(resolved, work),
        stock_video=bool(resolved.job.media.video and resolved.family.pairs_frames and not placement.encoders),
        engines_on_gpu=placement.engines_on_gpu,
        queue_mib=placement.queue_mib,
    )


def _shares_prefixes(resolved: ResolvedJob, work: Sequence[Work]) -> bool:
    if any(task.engine_calls > 1 for task in resolved.tasks.values()):
        return True
    return sum(part.shared_tokens for part in work) >= _WORTH_SHARING * sum(part.prompt_tokens for part in work)


def for_later_waves(resolved: ResolvedJob, spec: EngineSpec) -> EngineSpec:
    context = min(max(2 * spec.context_length + resolved.later_tokens, _CONTEXT), resolved.context_length)
    media = spec.max_media and max(spec.max_media, _MEDIA)
    return replace(spec, context_length=context, max_media=media, max_media_tokens=context)


def for_later_tasks(resolved: ResolvedJob, spec: EngineSpec) -> EngineSpec:
    guided = spec.guided or bool(resolved.family.checkpoint.file("tokenizer.json"))
    spec = replace(spec, guided=guided, shares_prefixes=True, max_media=max(1, spec.max_media))
    return for_later_waves(resolved, spec)


def serves(loaded: EngineSpec, wanted: EngineSpec) -> bool:
    if loaded.backend == "vllm" and (wanted.guided > loaded.guided or wanted.tapped_layers != loaded.tapped_layers):
        return False
    sizes = ("context_length", "max_media", "max_media_tokens", "stock_video")
    return loaded.adapters == wanted.adapters and all(getattr(loaded, name) >= getattr(wanted, name) for name in sizes)
