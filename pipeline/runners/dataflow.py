"""Runs plain stage functions on Ray Data. Only small records, one or so a shard, come back to the driver."""

import os
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import pyarrow as pa
import ray
from ray.data import DataContext, Dataset
from ray.exceptions import RayError

from pipeline.config.run import RunConfig
from pipeline.errors import MmpipeError
from pipeline.io import tables
from pipeline.media.isolation import isolated
from pipeline.runners.cluster import deadline_for_nodes
from pipeline.runners.processes import freeze_imports, keep_freed_memory
from pipeline.runners.ray_internals import sharing_cpus, task_is_retried, watching
from pipeline.stages.parcels import pack, unpack

# A column to shuffle by, and what to do with each partition.
Step = tuple[str, Callable[[pa.Table], Any]]

_in_process = ContextVar("in_process", default=False)
node_wait_seconds = ContextVar("node_wait_seconds", default=RunConfig.gpu_wait_seconds)


@contextmanager
def in_process() -> Iterator[None]:
    """Inside, `each` and `exchange` run in the caller's process, which suits a few rows."""
    token = _in_process.set(True)
    try:
        yield
    finally:
        _in_process.reset(token)


@contextmanager
def data_context(**settings: Any) -> Iterator[DataContext]:
    """Datasets made inside take these settings. The caller's own stay as they are."""
    original = DataContext.get_current()
    context = original.copy()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.raise_original_map_exception = True
    context.execution_no_progress_timeout_s = -1  # a large model may take longer than any limit to load
    for name, value in settings.items():
        setattr(context, name, value)
    with DataContext.current(context):
        yield context


def from_values(values: Sequence[object]) -> Dataset:
    """One block, and so one task, for each value."""
    return ray.data.from_blocks([pack(value) for value in values])


def map_blocks(dataset: Dataset, function: Callable[..., Any], *arguments: object, **options: Any) -> Dataset:
    return dataset.map_batches(function, fn_args=arguments, batch_size=None, batch_format="pyarrow", **options)


def on_values(block: pa.Table, function: Callable[[Any], object]) -> Iterator[pa.Table]:
    keep_freed_memory()
    for value in unpack(block):
        try:
            with isolated() if task_is_retried() else nullcontext():  # a picture may be what killed the last worker
                result = function(value)
        except KeyboardInterrupt:
            # Ray has cancelled the task, perhaps inside torch's import, which cannot run twice in one process.
            os._exit(1)
        yield pack(result)
    if "torch" in sys.modules:
        freeze_imports()


def results(
    dataset: Dataset, stages: Sequence[str] = (), busy: Callable[[], bool] = lambda: True
) -> Generator[Any, None, None]:
    """Run a dataset of packed values. A worker's error is raised as itself, if it is one of ours or an OSError.

    It fails if for too long there is no node with a CPU, or none for one of the `stages`. While it is not `busy`,
    it leaves its CPUs to other datasets.
    """
    try:
        with watching(dataset, deadline_for_nodes(node_wait_seconds.get(), stages)), sharing_cpus(dataset, busy):
            for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                yield from unpack(block) if len(block) else ()
    except RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, MmpipeError | OSError):
            raise cause from None
        raise


def each(values: Sequence[object], function: Callable[[Any], object]) -> Iterator[Any]:
    """The function's results, as they finish."""
    if _in_process.get():
        return map(function, values)
    with data_context(target_max_block_size=1):
        dataset = map_blocks(from_values(values), on_values, function)
    return results(dataset)


def partitions_for(rows: int, partition_rows: int) -> int:
    return max(1, -(-rows // partition_rows))


def exchange(
    sources: Sequence[object], read: Callable[[Any], pa.Table], steps: Sequence[Step], partitions: int
) -> Iterator[Any]:
    """Read a table from each source, then shuffle and apply each step. The last step returns a list of results."""
    if partitions == 1 or _in_process.get():
        for found in each([sources], partial(_without_shuffles, read, steps)):
            yield from found
        return
    with data_context():
        dataset = map_blocks(from_values(sources), _read_tables, read)
    for position, (column, function) in enumerate(steps, 1):
        dataset = dataset.repartition(partitions, keys=[column])
        dataset = map_blocks(dataset, _apply_step, function, position == len(steps))
    for found in results(dataset):
        yield from found


def _without_shuffles(read: Callable[[Any], pa.Table], steps: Sequence[Step], sources: Sequence[object]) -> Any:
    table = pa.concat_tables(tables.in_threads(read, sources))
    for _, function in steps:
        if not len(table):
            return []
        table = function(table)
    return table


def _read_tables(block: pa.Table, read: Callable[[Any], pa.Table]) -> Iterator[pa.Table]:
    for source in unpack(block):
        yield read(source).replace_schema_metadata()


def _apply_step(block: pa.Table, function: Callable[[pa.Table], Any], last: bool) -> pa.Table:
    return pack(function(block)) if last else function(block)
