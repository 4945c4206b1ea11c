"""Where encoders and engines live: in one chain on Ray Data, for a run or for a whole session."""

import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

import ray

from pipeline.engines import engine_class
from pipeline.engines.base import EngineSpec
from pipeline.engines.memory import weight_bytes
from pipeline.engines.vllm.settings import why_no_hidden_states
from pipeline.errors import ConfigError, MmpipeError
from pipeline.models.base import Family
from pipeline.planning.placement import Cluster, Placement, can_start, place
from pipeline.planning.resolved import ResolvedJob
from pipeline.records import Shard
from pipeline.runners import cluster, dataflow, specs
from pipeline.runners.chain import Chain
from pipeline.runners.logs import logs_to
from pipeline.runners.ray_internals import before_shutdown
from pipeline.runners.reservation import Reservation, has_free_gpus
from pipeline.stages.group import Work
from pipeline.stages.parcels import Parcel
from pipeline.state.folder import StateFolder

_sessions: "weakref.WeakSet[SessionRunner]" = weakref.WeakSet()


class Runner:
    """A job's. It lets go of Ray and the models when the run ends."""

    _local = False
    _chain: Chain | None = None
    _planned: Placement | None = None  # what the chain was asked for, before nodes came or went
    _gpu_seconds = 0.0  # of the chains that have closed

    @property
    def gpu_seconds(self) -> float:
        """How long it has held GPUs so far, summed over them."""
        return self._gpu_seconds + (chain.gpu_seconds if (chain := self._chain) else 0)

    def join(self, resolved: ResolvedJob, state: StateFolder, stack: ExitStack) -> None:
        """Join Ray until the stack closes."""
        stack.enter_context(cluster.connected())
        stack.callback(self.unload)
        _wait_for_worker(resolved)
        cluster.require_shared({"output.uri": state.root, "output.state": state.answers_root})

    def cpus(self) -> int:
        return int(ray.cluster_resources().get("CPU", 0))

    def place(self, resolved: ResolvedJob, say: Callable[[str], None]) -> Placement:
        """Make the `auto` choices, and refuse a job that does not fit the cluster."""
        self._cluster, self._say = cluster.inspect_cluster(), say
        placement = _checked_placement(resolved, self._cluster)
        if not (self._chain and placement in (self._planned, self._chain.placement)):
            several = f", {placement.engines_on_gpu} on each" * (placement.engines_on_gpu > 1)
            say(f"Engine: {placement.backend} on the {placement.device.upper()}{several} ({placement.backend_reason})")
            say(f"Encoder mode: {placement.mode} ({placement.mode_reason})")
        return placement

    def start_early(self, resolved: ResolvedJob, state: StateFolder, placement: Placement) -> None:
        """Let the actors import while the first shards are indexed, unless that would wait for GPUs or add nodes."""
        if not self._chain and has_free_gpus(placement):
            with ExitStack() as held:
                reservation = held.enter_context(closing(Reservation(placement)))
                if reservation.wait(cluster.LOOK_SECONDS):
                    _unload_sessions()
                    self._chain, self._planned = Chain(resolved, state, reservation, self._local), placement
                    held.pop_all()

    def serves(self, resolved: ResolvedJob, placement: Placement, work: Sequence[tuple[Shard, Work]]) -> bool:
        """Whether `submit` would leave the loaded engines, and the work that they hold, alone."""
        if not (chain := self._chain):
            return True
        if chain.displaced or chain.model != resolved.job.model or placement not in (self._planned, chain.placement):
            return False
        wanted = specs.engine_spec(resolved, chain.placement, [part for _, part in work])
        fits = chain.spec is None or resolved.job.only_embeds or specs.serves(chain.spec, wanted)
        has_tower = chain.spec is None or chain.spec.max_media or not wanted.max_media
        return bool(fits and has_tower)

    def submit(
        self,
        resolved: ResolvedJob,
        state: StateFolder,
        run: str,
        placement: Placement,
        work: Sequence[tuple[Shard, Work]],
        report: Callable[[Parcel], None],
        more: bool,
    ) -> Future[float]:
        """As Chain.submit. `more` says that further waves follow."""
        if not self.serves(resolved, placement, work):
            if self._chain and self._chain.displaced:
                self._say("A node was lost and nothing took its place, so the job goes on with the GPUs that are left.")
                self._cluster = replace(self._cluster, can_grow=False)
            self.unload()
        chain = self._chain or self._start(resolved, state, placement)
        if chain.spec is None:
            spec = specs.engine_spec(resolved, chain.placement, [part for _, part in work])
            chain.load(self._with_room(resolved, spec, more))
        return chain.submit(resolved, run, work, report)

    def end_run(self) -> None:
        self.unload()

    def unload(self) -> None:
        chain, self._chain = self._chain, None
        if chain:
            chain.close()
            self._gpu_seconds += chain.gpu_seconds

    def _with_room(self, resolved: ResolvedJob, spec: EngineSpec, more: bool) -> EngineSpec:
        return specs.for_later_waves(resolved, spec) if more else spec

    def _start(self, resolved: ResolvedJob, state: StateFolder, placement: Placement) -> Chain:
        _unload_sessions()  # a cell that runs twice would wait for the GPUs that its first run holds
        seconds, started, said = resolved.job.run.gpu_wait_seconds, time.monotonic(), None
        with ExitStack() as held:
            reservation = None
            while True:
                fitting = placement if self._cluster.can_grow else self._on_what_is_left(resolved, placement)
                if not (reservation and reservation.placement == fitting):
                    held.close()
                    reservation = held.enter_context(closing(Reservation(fitting)))
                if reservation.wait(cluster.LOOK_SECONDS):
                    break
                if time.monotonic() - started > seconds:
                    raise MmpipeError(
                        f"The job needs {reservation}, which did not become free within run.gpu_wait_seconds "
                        f"({seconds:g} s)."
                    )
                if said != (said := f"Waiting for {reservation}, for up to {seconds:g} s."):
                    self._say(said)
            if fitting.mode_reason != placement.mode_reason:
                self._say(f"Encoder mode: {fitting.mode} ({fitting.mode_reason})")
            self._chain, self._planned = Chain(resolved, state, reservation, self._local), placement
            held.pop_all()
        return self._chain

    def _on_what_is_left(self, resolved: ResolvedJob, placement: Placement) -> Placement:
        """If not even one engine and one encoder fit as planned, they may fit in another way, as on one GPU."""
        job, left = resolved.job, cluster.live_cluster()
        if left.gpus and not can_start(job, placement, left):
            engine = replace(job.engine, backend=placement.backend, replicas=None)
            smallest = replace(resolved, job=replace(job, engine=engine, encoder=replace(job.encoder, replicas=1)))
            left = replace(self._cluster, cpus=left.cpus, gpus=left.gpus, node_gpus=left.node_gpus, nodes=left.nodes)
            with suppress(ConfigError):
                fitting = _checked_placement(smallest, left)
                most = placement.engines.most // placement.engines_on_gpu * fitting.engines_on_gpu
                least = min(fitting.engines.least, most)
                return replace(fitting, engines=replace(fitting.engines, least=least, most=most))
        return placement


class SessionRunner(Runner):
    """It keeps Ray and the models between runs, whose input and state lie in the caller's temporary folder."""

    _local = True

    def __init__(self) -> None:
        self._ray = ExitStack()
        _sessions.add(self)
        before_shutdown(_unload_sessions)

    def join(self, resolved: ResolvedJob, state: StateFolder, stack: ExitStack) -> None:
        cluster.refuse_other_rays()
        if not ray.is_initialized():  # whoever started it may have stopped it since
            self.close()
            self._ray.enter_context(cluster.connected())
        if self._chain and not self._chain.running:
            self.unload()
        _wait_for_worker(resolved)

    def place(self, resolved: ResolvedJob, say: Callable[[str], None]) -> Placement:
        chain = self._chain
        if chain and chain.model == resolved.job.model and chain.placement.encoders and resolved.job.only_embeds:
            return chain.placement
        return super().place(resolved, say)

    def end_run(self) -> None:
        pass

    def unload(self) -> None:
        if self._chain:
            with logs_to(None):  # between runs, Ray would write into the notebook
                super().unload()

    def close(self) -> None:
        self.unload()
        self._ray.close()

    def _with_room(self, resolved: ResolvedJob, spec: EngineSpec, more: bool) -> EngineSpec:
        return specs.for_later_tasks(resolved, spec)


def _unload_sessions() -> None:
    for session in list(_sessions):
        session.unload()


def _wait_for_worker(resolved: ResolvedJob) -> None:
    dataflow.node_wait_seconds.set(resolved.job.run.gpu_wait_seconds)
    cluster.wait_for_worker(resolved.job.run.gpu_wait_seconds)


def _checked_placement(resolved: ResolvedJob, nodes: Cluster) -> Placement:
    family, job = resolved.family, resolved.job
    lacks = why_no_hidden_states(resolved.tapped_layers, resolved.generates)
    width = family.embedding_width if family.has_tower else 0
    placement = place(job, nodes, family.has_tower, lacks, weight_bytes(family), family.stock_by_default, width)
    family.check_parallel(*job.engine.ranks)
    cluster.beside_engines(partial(_check_engine, family, specs.engine_spec(resolved, placement)))
    return placement


def _check_engine(family: Family, spec: EngineSpec) -> None:
    engine_class(spec.backend).check(family, spec)
