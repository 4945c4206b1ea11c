"""Inside vLLM: a scheduler for models with recurrent layers, under which only primers write to the prefix cache.

The stock one saves every prompt's state at its last whole unit. That cuts each prompt in two, pushes the shared states
out of the cache, and closes a step whenever the next request could reuse a state that this step saves. With five
questions a picture, steps then hold about one picture each.
"""

from typing import Any

from vllm.v1.core.sched import async_scheduler, scheduler

from pipeline.engines.vllm.tuning import PRIMER


def _is_primer(request: Any) -> bool:
    return PRIMER in (request.sampling_params.extra_args or ())


class Scheduler(scheduler.Scheduler):
    mamba_partial_cache_hit: bool  # whether the stock scheduler ends a chunk at the prompt's last whole unit

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._splits_primers = self.mamba_partial_cache_hit
        coordinator = self.kv_cache_manager.coordinator
        cache_blocks = coordinator.cache_blocks

        def cache_for_primers(request: Any, *more: Any, **options: Any) -> None:
            if _is_primer(request):
                cache_blocks(request, *more, **options)

        coordinator.cache_blocks = cache_for_primers

    def _mamba_block_aligned_split(self, request: Any, *more: Any, **options: Any) -> int:
        self.mamba_partial_cache_hit = self._splits_primers and _is_primer(request)
        return super()._mamba_block_aligned_split(request, *more, **options)


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    pass
