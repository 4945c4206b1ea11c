"""The output folder: its file names, its one schema, and a shard's rows joined to their answers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline import storage, tables
from pipeline.keys import hash_values
from pipeline.schemas import user_columns
from pipeline.sources import conform_columns, unify_columns
from pipeline.state.folder import StateFolder
from pipeline.state.manifest import Entry, Indexed, decode_schema

SUCCESS = "_SUCCESS"
SUMMARY = "_summary.json"
LOG = "_run.log"
_PART = re.compile(r"part-[\w-]*-[0-9a-f]{12}\.parquet")


def part_name(shard_name: str) -> str:
    """Repeatable, and sorted much as the shards are."""
    readable = re.sub(r"[^A-Za-z0-9]+", "_", shard_name)[-120:]
    return f"part-{readable}-{hash_values(shard_name)[:12]}.parquet"


def list_files(output: str) -> tuple[set[str], list[str]]:
    """Our Parquet files, and any others that a reader of the folder would take for data."""
    names = [name for name in storage.list_names(output) if not name.startswith(("_", "."))]
    return set(filter(_PART.fullmatch, names)), [name for name in names if not _PART.fullmatch(name)]


def unified_columns(entries: Iterable[Entry]) -> pa.Schema:
    first_with: dict[str, str] = {}
    for entry in entries:
        if entry.indexed:
            first_with.setdefault(entry.indexed.columns, entry.shard.name)
    return unify_columns({name: decode_schema(columns) for columns, name in first_with.items()})


def layouts(entries: Iterable[Entry], columns: pa.Schema) -> dict[str, str]:
    """For each indexed shard, a hash of all that its file depends on but the answers."""
    described = hash_values([(field.name, str(field.type)) for field in columns])
    return {entry.shard.name: hash_values(entry.indexed.digest, described) for entry in entries if entry.indexed}


@dataclass(frozen=True)
class Joined:
    table: pa.Table
    answered: np.ndarray  # for each row, whether every task has its answer or error
    retry: bool  # some failures are passing ones


@dataclass(frozen=True)
class OutputFormat:
    columns: pa.Schema  # the user's, unified over all shards
    tasks: Mapping[str, Sequence[str] | None]  # name to choices

    def join(self, state: StateFolder, indexed: Indexed, answers: pa.Table) -> Joined:
        rows = tables.read_table(state.index_file(indexed.scan_id))
        requests = tables.read_table(state.index_file(indexed.requests_id), ["key", "error"])
        keys = answers["key"].combine_chunks()
        found = answers.take(pc.index_in(requests["key"], keys, skip_nulls=True))
        errors = _first_valid(requests["error"], found["error"])
        settled = pc.or_(pc.is_valid(errors), pc.is_valid(found["key"])).to_numpy()

        results = {"media_keys": _media_keys(rows["media"].combine_chunks())}
        task_errors = []
        for position, (name, choices) in enumerate(self.tasks.items()):
            own = found.slice(position * len(rows), len(rows))
            task_errors.append(_public(errors.slice(position * len(rows), len(rows))))
            results[name] = own["text"].cast(pa.string())
            results[f"{name}_info"] = _info(own, task_errors[-1], choices)
        results["error"] = reduce(_first_valid, task_errors)

        table = rows.select(["row_id", "source", "source_row"]).replace_schema_metadata()
        passed = conform_columns(user_columns(rows), self.columns)
        names = _free_names(passed.column_names, [*table.column_names, *results])
        for field, name, column in zip(passed.schema, names, passed.columns, strict=True):
            table = table.append_column(pa.field(name, field.type), column)
        for name, column in results.items():
            table = table.append_column(name, column)
        retry = bool(pc.any(pc.struct_field(errors, "transient")).as_py())
        return Joined(table, settled.reshape(len(self.tasks), len(rows)).all(axis=0), retry)


def _first_valid(first: pa.ChunkedArray, second: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(pc.is_valid(first), first, second)


def _public(errors: pa.ChunkedArray) -> pa.StructArray:
    errors = errors.combine_chunks()
    fields = [pc.struct_field(errors, name) for name in ("code", "message")]
    return pa.StructArray.from_arrays(fields, ["code", "message"], mask=pc.is_null(errors))


def _media_keys(media: pa.ListArray) -> pa.ListArray:
    return pa.ListArray.from_arrays(media.offsets, media.values.field("key"))


def _info(answers: pa.Table, errors: pa.Array, choices: Sequence[str] | None) -> pa.StructArray:
    fields = {name: answers[name].combine_chunks() for name in ("finish_reason", "prompt_tokens", "completion_tokens")}
    if choices:
        shares = answers["probabilities"].to_pylist()
        fields["probabilities"] = pa.array(
            [row and list(zip(choices, row, strict=True)) for row in shares],
            pa.map_(pa.string(), pa.float64()),
        )
    fields["error"] = errors
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def _free_names(names: Sequence[str], ours: Sequence[str]) -> list[str]:
    """Rename the user's columns that clash with ours. Case is ignored, as SQL engines ignore it."""
    reserved = {name.lower() for name in ours}
    taken = reserved | {name.lower() for name in names}
    free = []
    for name in names:
        if name.lower() in reserved:
            while name.lower() in taken:
                name = f"input_{name}"
            taken.add(name.lower())
        free.append(name)
    return free
