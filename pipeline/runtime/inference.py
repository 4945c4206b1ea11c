"""Step 3 on Ray Data: fetch, prepare, the encoder pool and the engine pool, with bounded queues between."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, Dataset, ExecutionResources, TaskPoolStrategy
from ray.exceptions import RayError

from pipeline.engines import engine_class
from pipeline.engines.base import EngineSpec
from pipeline.recipe import Recipe
from pipeline.records import Shard
from pipeline.runtime import dataflow, pacing
from pipeline.runtime.actors import EncoderActor, EngineActor
from pipeline.runtime.cluster import on_node, wait_for_gpus
from pipeline.runtime.interrupts import before_interrupts
from pipeline.runtime.metrics import watch_queues
from pipeline.runtime.nodes import FOR_ENCODERS, FOR_ENGINES, FOR_READERS
from pipeline.runtime.placement import Cluster, Placement, Pool
from pipeline.stages.encode import Encoder
from pipeline.stages.generate import Generator
from pipeline.stages.group import Work
from pipeline.stages.ledger import Ledger
from pipeline.stages.load import Fetcher, Preparer
from pipeline.stages.parcels import Parcel, pack, unpack
from pipeline.state.answers import AnswerStore
from pipeline.state.folder import StateFolder

_STOP_SECONDS = 20.0
_UNKNOWN_MEDIA_TOKENS = 16384  # for a model whose layouts only vLLM knows


def engine_spec(recipe: Recipe, placement: Placement, work: Sequence[Work] = ()) -> EngineSpec:
    max_media = max((part.max_media for part in work), default=1)
    needed = max((part.longest for part in work), default=recipe.context_length)
    if not recipe.family.has_tower:
        needed += max_media * _UNKNOWN_MEDIA_TOKENS
    config = recipe.job.engine
    return EngineSpec(
        config,
        placement.backend,
        placement.device,
        embedded=placement.encoders is not None,
        context_length=config.max_context or min(max(needed, 2), recipe.context_length),
        max_media=max_media,
        max_media_tokens=max((part.max_media_tokens for part in work), default=1),
        gpu_memory=placement.engines.memory or EngineSpec.gpu_memory,
        spans_nodes=placement.spans_nodes,
        adapters=recipe.adapters,
        guided=any(task.schema for task in recipe.tasks.values()),
        generates=recipe.generates,
        tapped_layers=recipe.tapped_layers,
    )


def encoder_options(encoders: Pool) -> dict[str, Any]:
    return {"num_gpus": encoders.gpus, "label_selector": FOR_ENCODERS}


def engine_options(placement: Placement) -> dict[str, Any]:
    """What an engine's actor asks of Ray."""
    if not placement.spans_nodes:
        return {"num_gpus": placement.engines.gpus, "label_selector": FOR_ENGINES}
    # Its GPUs are in its own placement group, but vLLM must start beside one.
    gpu_nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    return {"num_gpus": 0, "label_selector": {"ray.io/node-id": f"in({','.join(gpu_nodes)})"} | FOR_ENGINES}


def infer(
    recipe: Recipe,
    state: StateFolder,
    run: str,
    cluster: Cluster,
    placement: Placement,
    work: Sequence[tuple[Shard, Work]],
    report: Callable[[Parcel], None],
) -> None:
    """Answer the work. `report` gets each finished parcel, with `busy` spread over its pools, and may raise."""
    placement = _no_larger_than_work(placement, [part for _, part in work])
    if placement.device == "gpu":
        wait_for_gpus(placement, recipe.job.run.gpu_wait_seconds)
    workers = pacing.workers(cluster, placement, len(work))
    ledger = ray.remote(Ledger).options(**on_node(ray.get_runtime_context().get_node_id())).remote()
    stop = partial(_stop_engines, ledger)
    try:
        dataset = _dataset(recipe, state, run, cluster, placement, work, ledger)
        # Ray kills the actors as soon as an exception passes through its iterator, so they are stopped first.
        with (
            dataflow.scheduling_every(pacing.PACES[placement.device].scheduling_seconds),
            before_interrupts(stop),
            closing(dataflow.results(dataset)) as parcels,
        ):
            for parcel in parcels:
                parcel.busy = {stage: seconds / workers[stage] for stage, seconds in parcel.busy.items()}
                try:
                    report(parcel)
                except Exception:
                    stop()
                    raise
    finally:
        ray.kill(ledger)


def _no_larger_than_work(placement: Placement, parts: Sequence[Work]) -> Placement:
    """Start no actor that could never get an item."""
    items = sum(part.items for part in parts)

    def fitted(pool: Pool) -> Pool:
        return replace(pool, least=min(pool.least, items), most=min(pool.most, items))

    encoders = placement.encoders and fitted(placement.encoders)
    return replace(placement, engines=fitted(placement.engines), encoders=encoders)


def _dataset(
    recipe: Recipe,
    state: StateFolder,
    run: str,
    cluster: Cluster,
    placement: Placement,
    work: Sequence[tuple[Shard, Work]],
    ledger: Any,
) -> Dataset:
    parts = [part for _, part in work]
    engines, encoders, pace = placement.engines, placement.encoders, pacing.PACES[placement.device]
    spec = engine_spec(recipe, placement, parts)
    capacity = engine_class(spec.backend).capacity(spec)
    requests = sum(part.requests for part in parts)
    parcel_requests = max(1, min(capacity // 2, math.ceil(requests / (4 * engines.most))))
    engine_calls = pacing.engine_calls(recipe, parts, capacity, parcel_requests, pace)

    # A block size of one byte keeps each parcel in a block, and so in a task, of its own.
    with dataflow.data_context(target_max_block_size=1) as context:
        context.memory_usage_poll_interval_s = None  # or each task starts a thread to measure itself
        # Ray lets the tasks that are running finish past its limit.
        soft = pacing.queue_bytes(recipe.job, placement) * 3 // 4
        context.execution_options.resource_limits = ExecutionResources.for_limits(object_store_memory=soft)
        watch_queues(context, state.output)
        dataset = dataflow.from_values([(shard, part.uri) for shard, part in work])

    # Readers and actors reserve no CPU, so that they never starve the resizing. That also keeps Ray from
    # fusing the stages.
    readers = TaskPoolStrategy(size=pacing.readers(cluster, placement))
    preparer = Preparer(recipe, for_tower=spec.embedded)
    fetcher = Fetcher(recipe, state, parcel_requests, pace.parcel_patches)
    dataset = dataflow.map_blocks(dataset, _fetch, fetcher, num_cpus=0, compute=readers, label_selector=FOR_READERS)
    dataset = dataflow.map_blocks(dataset, dataflow.on_values, preparer, num_cpus=pacing.cpus_to_prepare(placement))

    if encoders and spec.max_media:
        encoder = partial(Encoder, recipe, placement.device, encoders.memory, encoders.most, recipe.job.only_embeds)
        dataset = _map_actors(dataset, EncoderActor, encoder, encoders, pace.encoder_calls, encoder_options(encoders))

    def call_ledger(method: str, *arguments: object) -> Any:
        return getattr(ledger, method).remote(*arguments)

    generator = partial(Generator, recipe, spec, AnswerStore(state.answers).add, run, capacity, call_ledger)
    return _map_actors(dataset, EngineActor, generator, engines, engine_calls, engine_options(placement))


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


def _fetch(block: pa.Table, fetcher: Fetcher) -> Iterator[pa.Table]:
    for source in unpack(block):
        yield from map(pack, fetcher(source))


def _stop_engines(ledger: Any) -> None:
    """Have each engine store the answers that it holds."""
    deadline = time.monotonic() + _STOP_SECONDS
    try:
        while ray.get(ledger.stop.remote(), timeout=_STOP_SECONDS) and time.monotonic() < deadline:
            time.sleep(0.2)
    except RayError:
        return
