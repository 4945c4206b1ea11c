"""Everything of Ray's that mmpipe needs and that has no public call. A test is named after each function."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import ray
from ray.core.generated.gcs_pb2 import ActorTableData
from ray.data import Dataset, ExecutionResources
from ray.data._internal.execution import streaming_executor_state
from ray.data._internal.execution.execution_callback import ExecutionCallback


@dataclass(frozen=True)
class Sizes:
    """For a dataset that has one stage with a limit on its tasks, and ends in a pool of actors."""

    tasks: int
    least_actors: int
    most_actors: int
    queue_bytes: int


@dataclass
class _Claim:
    busy: Callable[[], bool]
    cpus: float = 0  # that Ray Data has set aside for the dataset


# It takes each operator's name and the bytes of its blocks in the object store, and may return new sizes.
Watcher = Callable[[dict[str, int]], Sizes | None]

# The GPUs are no limit of Ray Data's to keep: each actor waits for its own placement group.
_LEAST_SHARE = ExecutionResources(cpu=2, gpu=1 << 20)
_WATCHERS = "mmpipe_watchers"
_watchers: dict[int, Watcher] = {}  # a dataset's context travels to the workers, so it holds only numbers
_numbers = itertools.count()
_CLAIM = "mmpipe_claim"
_claims: dict[int, _Claim] = {}


@contextmanager
def scheduling_every(seconds: float) -> Iterator[None]:
    """Ray Data hands blocks on ten times a second."""
    usual = streaming_executor_state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S
    streaming_executor_state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S = seconds
    try:
        yield
    finally:
        streaming_executor_state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S = usual


@contextmanager
def watching(dataset: Dataset, watcher: Watcher) -> Iterator[None]:
    """Call it at every step of the dataset's scheduler. An exception that it raises ends the dataset."""
    _watchers[number := next(_numbers)] = watcher
    if not (others := dataset.context.get_config(_WATCHERS, ())):
        dataset.context.custom_execution_callback_classes.append(_Watch)
    dataset.context.set_config(_WATCHERS, (*others, number))
    try:
        yield
    finally:
        del _watchers[number]


class _Watch(ExecutionCallback):
    def on_execution_step(self, executor: Any) -> None:
        held = {operator.name: operator.metrics.obj_store_mem_used for operator in executor._topology}
        for watcher in filter(None, map(_watchers.get, executor._data_context.get_config(_WATCHERS))):
            if sizes := watcher(held):
                _resize(executor, sizes)


def _resize(executor: Any, sizes: Sizes) -> None:
    pool = [pool for operator in executor._topology for pool in operator.get_autoscaling_actor_pools()][-1]
    least, most = sizes.least_actors, sizes.most_actors
    pool._config = replace(pool._config, min_size=least, initial_size=least, max_size=most)
    [caps] = [policy._concurrency_caps for policy in executor._backpressure_policies if policy.name == "ConcurrencyCap"]
    for operator in caps:
        if caps[operator] < math.inf:
            caps[operator] = operator._max_concurrency = sizes.tasks
    executor._options.resource_limits = ExecutionResources.for_limits(object_store_memory=sizes.queue_bytes)


@contextmanager
def sharing_cpus(dataset: Dataset, busy: Callable[[], bool]) -> Iterator[None]:
    """Such datasets pool the CPUs that Ray Data gives them, and those that are busy take equal parts.

    Left to itself, it serves the oldest dataset's wishes first, and keeps them for minutes after its work has ended.
    """
    _claims[number := next(_numbers)] = _Claim(busy)
    dataset.context.custom_execution_callback_classes.insert(0, _Share)  # before keep_moving raises the share
    dataset.context.set_config(_CLAIM, number)
    try:
        yield
    finally:
        del _claims[number]


class _Share(ExecutionCallback):
    def before_execution_starts(self, executor: Any) -> None:
        manager, own = executor._resource_manager, _claims[executor._data_context.get_config(_CLAIM)]
        granted = manager._get_total_resources

        def share() -> ExecutionResources:
            resources, claims = granted(), list(_claims.values())
            own.cpus = resources.cpu
            rivals = sum(claim.busy() for claim in claims if claim is not own)
            return resources.copy(cpu=math.ceil(sum(claim.cpus for claim in claims) / (1 + rivals)))

        manager._get_total_resources = share


def keep_moving(dataset: Dataset) -> None:
    """Ray lets a stage exceed its budget only while no task of the dataset runs, and ours has one that waits for work.

    A stage has no budget when the node's CPUs, divided among all live datasets, round down to none, or when one block
    is larger than its part of the queues.
    """
    dataset.context.custom_execution_callback_classes.append(_KeepMoving)


class _KeepMoving(ExecutionCallback):
    def before_execution_starts(self, executor: Any) -> None:
        manager, states = executor._resource_manager, executor._topology
        share, allocator = manager._get_total_resources, manager.op_resource_allocator
        fits, operators = allocator.can_submit_new_task, list(states)

        def all_wait_for(operator: Any) -> bool:
            later = operators[operators.index(operator) + 1 :]
            busy = (each.num_active_tasks() or states[each].total_enqueued_input_blocks() for each in later)
            return not (operator.num_active_tasks() or any(busy))

        manager._get_total_resources = lambda: share().max(_LEAST_SHARE)
        allocator.can_submit_new_task = lambda operator: fits(operator) or all_wait_for(operator)


def map_with_own_options(dataset: Dataset, actor: type, own: Callable[[], dict[str, Any]], **options: Any) -> Dataset:
    """`own` is called for each new actor. It is deprecated, but nothing else gives each its own placement group."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`ray_remote_args_fn` is deprecated")
        return dataset.map_batches(actor, ray_remote_args_fn=own, **options)


@cache
def before_shutdown(action: Callable[[], None]) -> None:
    """A dataset that outlives `ray.shutdown` would start another Ray from its own thread."""
    disconnect = ray._private.worker.disconnect

    def act_first(*arguments: Any, **named: Any) -> None:
        try:
            action()
        finally:
            disconnect(*arguments, **named)

    ray._private.worker.disconnect = act_first


def task_is_retried() -> bool:
    worker = ray._private.worker.global_worker
    return bool(worker.connected and worker.core_worker.get_current_task_attempt_number())


def autoscaler_groups() -> list[tuple[int, int]]:
    """GPUs a node, and the most nodes, of each group. A negative count is no limit."""
    config = ray._private.state.state.get_cluster_config()
    groups = config.node_group_configs if config else ()
    return [(int(group.resources.get("GPU", 0)), group.max_count) for group in groups]


def cpus_of_actors() -> float:
    """Those that live actors hold outside placement groups."""
    records = ray._private.state.state._connect_and_get_accessor().get_actor_table(None, "ALIVE")
    return sum(ActorTableData.FromString(record).required_resources.get("CPU", 0) for record in records)
