"""Step 3 as one Ray dataset: orders, fetch, prepare, encoders and engines, with bounded queues between."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, Dataset, ExecutionResources, TaskPoolStrategy

from pipeline.config.engine import NO_ENGINE
from pipeline.config.nodes import FOR_ENCODERS, FOR_ENGINES, FOR_READERS
from pipeline.engines import engine_class
from pipeline.planning.placement import Cluster, Placement, Pool
from pipeline.planning.resolved import ResolvedJob
from pipeline.runners import dataflow, pacing
from pipeline.runners.actors import EncoderActor, EngineActor
from pipeline.runners.cluster import on_this_node
from pipeline.runners.specs import engine_spec
from pipeline.stages.encode import Encoder, let_idle_threads_sleep
from pipeline.stages.generate import Generator
from pipeline.stages.load import MediaReader, Preparer
from pipeline.stages.parcels import pack, unpack
from pipeline.state.answers import AnswerStore
from pipeline.state.folder import StateFolder


def wire(
    resolved: ResolvedJob, state: StateFolder, cluster: Cluster, placement: Placement, coordinator: Any, local: bool
) -> Dataset:
    """It runs until the coordinator closes. `local` says that only the driver's node sees the input and the state."""
    pace = pacing.PACES[placement.device]
    # A block size of one byte keeps each parcel in a block, and so in a task, of its own.
    with dataflow.data_context(target_max_block_size=1) as context:
        context.memory_usage_poll_interval_s = None  # or each task starts a thread to measure itself
        context.issue_detectors_config.detectors = []  # they take a stage that waits for orders to have hung
        # Ray lets the tasks that are running finish past its limit.
        soft = pacing.queue_bytes(resolved.job, placement) * 3 // 4
        context.execution_options.resource_limits = ExecutionResources.for_limits(object_store_memory=soft)
        dataset = dataflow.from_values([None])

    # Readers and actors reserve no CPU, so that they never starve the resizing. That also keeps Ray from
    # fusing the stages.
    dataset = dataflow.map_blocks(dataset, _orders, coordinator, **on_this_node())
    readers = TaskPoolStrategy(size=pacing.readers(cluster, placement))
    where = on_this_node() if local else {"num_cpus": 0, "label_selector": FOR_READERS}
    dataset = dataflow.map_blocks(dataset, _fetch, MediaReader(state, pace.parcel_patches), compute=readers, **where)
    preparer = Preparer(resolved, for_tower=placement.encoders is not None)
    dataset = dataflow.map_blocks(dataset, dataflow.on_values, preparer, num_cpus=pacing.cpus_to_prepare(placement))

    if encoders := placement.encoders:
        encoder = partial(_start_encoder, resolved, placement, coordinator)
        options = {"num_gpus": encoders.gpus, "label_selector": FOR_ENCODERS}
        dataset = _map_actors(dataset, EncoderActor, encoder, encoders, pace.encoder_calls, options)

    store = partial(_store_through, coordinator, state.answers) if local else AnswerStore(state.answers).add
    engine = partial(_start_engine, resolved, placement, coordinator, store)
    calls = pacing.engine_calls(resolved.job, placement)
    return _map_actors(dataset, EngineActor, engine, placement.engines, calls, _engine_options(placement))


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
    return Encoder(resolved, placement.device, encoders.memory, encoders.most, pools=placement.backend == NO_ENGINE)


def _start_engine(
    resolved: ResolvedJob, placement: Placement, coordinator: Any, store: Callable[[pa.Table], object]
) -> Generator | None:
    engine_class(placement.backend).preload(engine_spec(resolved, placement))
    spec = ray.get(coordinator.spec.remote())
    return spec and Generator(
        resolved.family, spec, store, lambda name, *more: getattr(coordinator, name).remote(*more)
    )


def _store_through(coordinator: Any, uri: str, answers: pa.Table) -> None:
    ray.get(coordinator.store.remote(uri, answers))


def _engine_options(placement: Placement) -> dict[str, Any]:
    if not placement.spans_nodes:
        return {"num_gpus": placement.engines.gpus, "label_selector": FOR_ENGINES}
    # Its GPUs are in its own placement group, but vLLM must start beside one.
    gpu_nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    return {"num_gpus": 0, "label_selector": {"ray.io/node-id": f"in({','.join(gpu_nodes)})"} | FOR_ENGINES}


def _map_actors(
    dataset: Dataset,
    actor: type,
    build: Callable[[], object],
    pool: Pool,
    calls: int,
    options: dict[str, Any],
) -> Dataset:
    strategy = ActorPoolStrategy(
        min_size=pool.least,
        max_size=pool.most,
        max_concurrent_calls_per_actor=calls,
        max_tasks_in_flight_per_actor=calls,
        enable_true_multi_threading=True,
    )
    return dataset.map_batches(
        actor,
        fn_constructor_args=(build,),
        batch_size=1,
        batch_format="pyarrow",
        compute=strategy,
        num_cpus=0,
        **options,
    )
