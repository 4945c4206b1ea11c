"""Step 3 as one Ray dataset: orders, fetch, prepare, encoders and engines, with bounded queues between."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, Dataset, ExecutionResources, TaskPoolStrategy

from pipeline.config.engine import NO_ENGINE
from pipeline.config.nodes import nodes_for
from pipeline.engines import engine_class
from pipeline.planning.placement import Cluster, Placement, Pool
from pipeline.planning.resolved import ResolvedJob
from pipeline.runners import dataflow, pacing
from pipeline.runners.actors import EncoderActor, EngineActor
from pipeline.runners.cluster import on_this_node
from pipeline.runners.ray_internals import keep_moving, map_with_own_options
from pipeline.runners.reservation import Reservation
from pipeline.runners.specs import engine_spec
from pipeline.stages.encode import Encoder, let_idle_threads_sleep
from pipeline.stages.generate import Generator
from pipeline.stages.load import MediaReader, Preparer
from pipeline.stages.parcels import pack, unpack
from pipeline.state.answers import AnswerStore
from pipeline.state.folder import StateFolder

_BUSY = 0.9  # of a pool's places for parcels, at which it grows. Ray's own threshold is above 1, which ours never reach


def wire(
    resolved: ResolvedJob, state: StateFolder, cluster: Cluster, reservation: Reservation, coordinator: Any, local: bool
) -> Dataset:
    """It runs until the coordinator closes. `local` says that only the driver's node sees the input and the state."""
    placement = reservation.placement
    pace, sizes = pacing.PACES[placement.device], pacing.sizes(resolved.job, cluster, placement)
    # A block size of one byte keeps each parcel in a block, and so in a task, of its own.
    with dataflow.data_context(target_max_block_size=1) as context:
        context.memory_usage_poll_interval_s = None  # or each task starts a thread to measure itself
        context.issue_detectors_config.detectors = []  # they take a stage that waits for orders to have hung
        context.op_resource_reservation_enabled = True  # which divides the queues' budget among the stages
        context.execution_options.resource_limits = ExecutionResources.for_limits(object_store_memory=sizes.queue_bytes)
        # A pool never shrinks, since an actor that left in a lull would have to load its weights again.
        context.autoscaling_config = replace(
            context.autoscaling_config,
            actor_pool_util_upscaling_threshold=_BUSY,
            actor_pool_util_downscaling_threshold=-1,
        )
        dataset = dataflow.from_values([None])

    # Readers and actors reserve no CPU, so that they never starve the resizing. That also keeps Ray from
    # fusing the stages.
    dataset = dataflow.map_blocks(dataset, _orders, coordinator, **on_this_node())
    readers = TaskPoolStrategy(size=sizes.tasks)
    where = on_this_node() if local else {"num_cpus": 0, "label_selector": nodes_for("readers")}
    reader = MediaReader(state, pace.parcel_patches, pacing.parcel_bytes(placement))
    dataset = dataflow.map_blocks(dataset, _fetch, reader, compute=readers, **where)
    preparer = Preparer(resolved, for_tower=placement.encoders is not None)
    dataset = dataflow.map_blocks(dataset, dataflow.on_values, preparer, num_cpus=pacing.cpus_to_prepare(placement))

    if encoders := placement.encoders:
        encoder = partial(_start_encoder, resolved, placement, coordinator)
        dataset = _map_actors(dataset, EncoderActor, encoder, encoders, pace.encoder_calls, reservation.for_encoder)

    store = partial(_store_through, coordinator, state.answers) if local else AnswerStore(state.answers).add
    engine = partial(_start_engine, resolved, placement, coordinator, store)
    calls = pacing.engine_calls(placement)
    dataset = _map_actors(dataset, EngineActor, engine, placement.engines, calls, reservation.for_engine)
    keep_moving(dataset)
    return dataset


def _orders(_: pa.Table, coordinator: Any) -> Iterator[pa.Table]:
    """Asked for by number, so that Ray can run this task again."""
    for number in itertools.count():
        if (order := ray.get(coordinator.order.remote(number))) is None:
            return
        yield pack(order)


def _fetch(block: pa.Table, fetcher: MediaReader) -> Iterator[pa.Table]:
    for order in unpack(block):
        yield from map(pack, fetcher(order))


def _start_encoder(resolved: ResolvedJob, placement: Placement, coordinator: Any) -> Encoder | None:
    assert placement.encoders
    let_idle_threads_sleep()
    import_module("pipeline.models.towers.runner")
    spec = ray.get(coordinator.spec.remote())
    if not (spec and spec.max_media):
        return None
    encoders = placement.encoders
    with _time_to_load("An encoder", resolved, coordinator):
        return Encoder(resolved, placement.device, encoders.memory, encoders.most, pools=placement.backend == NO_ENGINE)


def _start_engine(
    resolved: ResolvedJob, placement: Placement, coordinator: Any, store: Callable[[pa.Table], object]
) -> Generator | None:
    engine_class(placement.backend).preload(engine_spec(resolved, placement))
    spec = ray.get(coordinator.spec.remote())
    with _time_to_load("An engine", resolved, coordinator):
        return spec and Generator(
            resolved.family, spec, store, lambda name, *more: getattr(coordinator, name).remote(*more)
        )


@contextmanager
def _time_to_load(who: str, resolved: ResolvedJob, coordinator: Any) -> Iterator[None]:
    """A load cannot be interrupted, so the driver is told, and it kills the actor."""
    seconds = resolved.job.engine.load_timeout
    reason = f"{who} did not load the model within engine.load_timeout ({seconds:g} s): read _run.log, or allow longer."
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), coordinator.give_up.remote, [reason])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _store_through(coordinator: Any, uri: str, answers: pa.Table) -> None:
    ray.get(coordinator.store.remote(uri, answers))


def _map_actors(
    dataset: Dataset,
    actor: type,
    build: Callable[[], object],
    pool: Pool,
    calls: int,
    options: Callable[[], dict[str, Any]],
) -> Dataset:
    strategy = ActorPoolStrategy(
        min_size=pool.least,
        max_size=pool.most,
        max_concurrent_calls_per_actor=calls,
        max_tasks_in_flight_per_actor=calls,
        enable_true_multi_threading=True,
    )
    return map_with_own_options(
        dataset,
        actor,
        options,
        fn_constructor_args=(build,),
        batch_size=1,
        batch_format="pyarrow",
        compute=strategy,
        num_cpus=0,
    )
