"""Where a job's encoders and engines live. By default, in Ray Data's pools, for one pass."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from pipeline.engines import engine_class
from pipeline.engines.base import EngineSpec
from pipeline.engines.vllm.settings import why_no_hidden_states
from pipeline.models.base import Family
from pipeline.recipe import Recipe
from pipeline.records import Shard
from pipeline.runtime import cluster
from pipeline.runtime.inference import engine_spec, infer
from pipeline.runtime.placement import Placement, place
from pipeline.stages.group import Work
from pipeline.stages.parcels import Parcel
from pipeline.state.folder import StateFolder


class Host:
    def join(self, recipe: Recipe, state: StateFolder, stack: ExitStack) -> None:
        """Join Ray until the stack closes."""
        stack.enter_context(cluster.connected())
        cluster.wait_for_worker(recipe.job.run.gpu_wait_seconds)
        cluster.require_shared({"output.uri": state.root, "output.state": state.answers_root})

    def place(self, recipe: Recipe, say: Callable[[str], None]) -> Placement:
        """Make the `auto` choices, and refuse a job that does not fit the cluster."""
        family, job = recipe.family, recipe.job
        self._cluster = cluster.inspect_cluster()
        lacks = why_no_hidden_states(recipe.tapped_layers, recipe.generates)
        placement = place(job, self._cluster, family.has_tower, lacks)
        family.check_parallel(*job.engine.ranks)
        cluster.beside_engines(partial(_check_engine, family, engine_spec(recipe, placement)))
        say(f"Engine: {placement.backend} on the {placement.device.upper()} ({placement.backend_reason})")
        say(f"Encoder mode: {placement.mode} ({placement.mode_reason})")
        return placement

    def infer(
        self,
        recipe: Recipe,
        state: StateFolder,
        run: str,
        placement: Placement,
        work: Sequence[tuple[Shard, Work]],
        report: Callable[[Parcel], None],
    ) -> None:
        from pipeline.runtime.warm import unload_all

        unload_all()
        infer(recipe, state, run, self._cluster, placement, work, report)


def _check_engine(family: Family, spec: EngineSpec) -> None:
    engine_class(spec.backend).check(family, spec)
