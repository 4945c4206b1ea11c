"""Everything of Ray's that mmpipe needs and that has no public call. A test is named after each function."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import ray
from ray.data import Dataset, ExecutionResources
from ray.data._internal.execution import streaming_executor_state
from ray.data._internal.execution.execution_callback import ExecutionCallback

Watcher = Callable[[dict[str, int]], None]  # takes each operator's name and the bytes of its blocks in the object store

_LEAST_CPUS = 2
_WATCHER = "mmpipe_watcher"
_watchers: dict[int, Watcher] = {}  # a dataset's context travels to the workers, so it holds only a number
_numbers = itertools.count()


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
    """Call it at every step of the dataset's scheduler. An exception that it raises ends the dataset.

    The dataset also keeps a share of the CPUs, however many others are running.
    """
    _watchers[number := next(_numbers)] = watcher
    dataset.context.set_config(_WATCHER, number)
    dataset.context.custom_execution_callback_classes.append(_Callback)
    try:
        yield
    finally:
        del _watchers[number]


class _Callback(ExecutionCallback):
    def before_execution_starts(self, executor: Any) -> None:
        # Ray divides each node's CPUs among all live datasets, and rounds down. It lets one that gets none go on only
        # while none of its tasks is running, and ours always has one that waits for work.
        manager = executor._resource_manager
        share = manager._get_total_resources
        manager._get_total_resources = lambda: share().max(ExecutionResources(cpu=_LEAST_CPUS))

    def on_execution_step(self, executor: Any) -> None:
        if watcher := _watchers.get(executor._data_context.get_config(_WATCHER)):
            watcher({operator.name: operator.metrics.obj_store_mem_used for operator in executor._topology})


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
