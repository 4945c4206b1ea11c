"""A job as one step between a user's own Ray Data steps. Workers write its input and read its output back."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import ray.data
from ray.data.block import BlockAccessor
from ray.data.datasource import Datasink, WriteResult
from ray.exceptions import RayTaskError

from pipeline.config.job import Job
from pipeline.config.overrides import job_with_overrides
from pipeline.driver import flow
from pipeline.errors import MmpipeError, OutputBusyError, require
from pipeline.io import storage, tables
from pipeline.io.keys import hash_bytes
from pipeline.notebook.data import (
    SHARD_BYTES,
    SHARD_ROWS,
    from_ray,
    reading_staged,
    unreadable_as_table,
    write_unless_same,
)
from pipeline.planning.resolved import ResolvedJob
from pipeline.runners import cluster, dataflow
from pipeline.sources.cuts import Cutter
from pipeline.stages import output
from pipeline.stages.parcels import unpack
from pipeline.state.folder import StateFolder
from pipeline.state.lease import live_holder
from pipeline.state.manifest import Manifest

# Folders in the output: the rows as the job reads them, and as they came where that differs, as for decoded pictures.
_INPUT, _ORIGINALS = "_input", "_originals"


def apply(dataset: ray.data.Dataset, job: Job) -> ray.data.Dataset:
    require(isinstance(dataset, ray.data.Dataset), f"apply takes a Ray Dataset, not {type(dataset).__name__}: use ask.")
    cluster.refuse_other_rays()
    if not ray.is_initialized():  # the result must outlive the call, so a Ray that is started here stays
        ray.init()
    if job.output:
        return _answer(dataset, job, storage.absolute(job.output.uri))
    alone = sum(node["Alive"] for node in ray.nodes()) == 1
    require(alone, "On a cluster, apply needs a folder that all nodes see: pass output or set output.uri.")
    with tempfile.TemporaryDirectory(prefix="mmpipe-apply-") as folder:
        return _answer(dataset, job, folder).materialize()


def _answer(dataset: ray.data.Dataset, job: Job, folder: str) -> ray.data.Dataset:
    job = job_with_overrides(vars(job), output=folder, set={"output.max_removed": 1})  # it mirrors the dataset
    job, state = reading_staged(job, storage.join(folder, _INPUT)), StateFolder(folder)
    ResolvedJob.resolve(job)  # a bad job is refused before the user's steps run
    if live_holder(state):
        raise OutputBusyError(
            f"Another run is writing to {storage.redact(folder)}: wait for it, or name another output."
        )
    state.create()
    cluster.require_shared({"output.uri": state.root})

    stager = _Stager(folder, job.input.media or ())
    options = dataset.context.execution_options
    usual, options.preserve_order = options.preserve_order, True  # so that a second call names its rows alike
    try:
        dataset.write_datasink(stager)
    except RayTaskError as error:
        if isinstance(error.cause, MmpipeError):
            raise error.cause from None
        raise
    finally:
        options.preserve_order = usual
    if not stager.names:
        return ray.data.from_items([])
    for own in (storage.join(folder, _INPUT), storage.join(folder, _ORIGINALS)):
        storage.remove(storage.join(own, name) for name in set(storage.list_names(own)) - stager.names)

    summary = flow.run(job)
    if summary.shards_failed:
        raise MmpipeError(summary.failure)
    if summary.stopped:  # a dataset has no way to say that rows are missing
        raise MmpipeError(f"Some rows have no answer yet: {summary.stopped}")
    entries = Manifest.load(state).entries.values()
    parts = [(output.part_name(entry.shard.name), entry.published.digest) for entry in entries if entry.published]
    return dataflow.map_blocks(dataflow.from_values(parts), _with_answers, folder, Cutter.of(job.input, job.media))


class _Stager(Datasink[list[str]]):
    """A file is named after its place and its contents, so no row can be joined to another dataset's answers."""

    def __init__(self, folder: str, media: tuple[str, ...]) -> None:
        self._folder, self._media = folder, media
        self.names: set[str] = set()

    def write(self, blocks: Iterable[Any], ctx: Any) -> list[str]:
        names: list[str] = []
        for rows in _pieces(blocks):
            with unreadable_as_table():
                readable = from_ray(rows, self._media)
                data = tables.to_parquet(readable.replace_schema_metadata())
            name = f"{ctx.task_idx:06}-{len(names):04}-{hash_bytes(data)[:16]}.parquet"
            if readable.schema != rows.schema:
                storage.write_bytes(storage.join(self._folder, _ORIGINALS, name), _to_arrow_file(rows))
            write_unless_same(storage.join(self._folder, _INPUT, name), data)
            names.append(name)
        return names

    def on_write_complete(self, write_result: WriteResult[list[str]]) -> None:
        self.names = {name for names in write_result.write_returns for name in names}


def _pieces(blocks: Iterable[Any]) -> Iterator[pa.Table]:
    for block in blocks:
        rows = BlockAccessor.for_block(block).to_arrow()
        step = min(SHARD_ROWS, max(1, len(rows) * SHARD_BYTES // max(rows.nbytes, 1)))
        yield from (rows.slice(start, step) for start in range(0, len(rows), step))


def _to_arrow_file(rows: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
        writer.write_table(rows)
    return sink.getvalue().to_pybytes()


def _with_answers(block: pa.Table, folder: str, cutter: Cutter) -> Iterator[pa.Table]:
    """The dataset's own rows, with the columns that each output file adds to them."""
    for name, digest in unpack(block):
        data = b""
        with suppress(FileNotFoundError):
            data = storage.read_bytes(storage.join(folder, name))
        if hash_bytes(data) != digest:
            raise MmpipeError(f"A later run has changed {storage.redact(folder)}: materialize a result to keep it.")
        part = pq.read_table(pa.BufferReader(data))
        if cutter.splits:  # the dataset's own row would bring a whole file along for each of its pages
            yield part.drop_columns(["source", "source_row"])
            continue
        added = part.column_names[part.column_names.index("media_keys") :]
        ours = ["row_id", *output._free_names(cutter.columns.names, added), *added]
        for source, answers in tables.split_by(part, "source"):
            rows = BlockAccessor.for_block(_read_original(folder, source)).take(answers["source_row"].to_numpy())
            rows = rows.rename_columns(output._free_names(rows.column_names, ours))
            for column in ours:
                rows = rows.append_column(column, answers[column])
            yield rows


def _read_original(folder: str, name: str) -> pa.Table:
    try:
        return pa.ipc.open_stream(storage.read_bytes(storage.join(folder, _ORIGINALS, name))).read_all()
    except FileNotFoundError:
        return tables.read_table(storage.join(folder, _INPUT, name))
