"""The output folder: its file names, its one schema, and a shard's rows joined to their answers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline import storage, tables
from pipeline.keys import hash_values
from pipeline.schemas import MARKS, user_columns
from pipeline.sources import conform_columns, unify_columns
from pipeline.state.folder import StateFolder
from pipeline.state.manifest import Entry, Indexed, decode_schema
from pipeline.tasks.columns import public_errors, samples, task_columns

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
    shards = {entry.shard.name: entry.indexed for entry in entries if entry.indexed}
    return {name: hash_values(shard.asked_digest, shard.marks_id, described) for name, shard in shards.items()}


@dataclass(frozen=True)
class Joined:
    table: pa.Table
    answered: np.ndarray  # for each row, whether every task has its answer or error
    retry: bool  # some failures are passing ones


@dataclass(frozen=True)
class OutputFormat:
    columns: pa.Schema  # the user's, unified over all shards
    settings: Mapping[str, Any]  # as in the manifest

    def join(self, state: StateFolder, indexed: Indexed, answers: pa.Table) -> Joined:
        rows = tables.read_table(state.index_file(indexed.scan_id))
        requests = tables.read_table(state.index_file(indexed.asked_id), ["key", "place", "error"])
        found = answers.take(pc.index_in(requests["key"], answers["key"].combine_chunks(), skip_nulls=True))
        found = tables.with_column(found, "error", tables.first_valid(requests["error"], found["error"]))
        settled = pc.or_(pc.is_valid(found["error"]), pc.is_valid(found["key"])).to_numpy()
        slots = sum(map(samples, self.settings["tasks"].values()))

        results = {"media_keys": _media_keys(rows["media"].combine_chunks())}
        if dedupe := self.settings.get("dedupe"):
            marks = _marks(state, indexed)
            results |= dict(zip(marks.column_names, marks.columns, strict=True))
            if dedupe["near"] == "reuse":
                lenders = marks["representative"].take(np.tile(np.arange(len(rows)), slots))
                found = found.append_column("reused_from", pc.if_else(pc.is_null(requests["place"]), lenders, None))
        errors, start = [public_errors(rows["error"])], 0
        for name, task in self.settings["tasks"].items():
            size = samples(task) * len(rows)
            results[name], results[f"{name}_info"] = task_columns(task, found.slice(start, size))
            errors.append(results[f"{name}_info"].field("error"))
            start += size
        results["error"] = reduce(tables.first_valid, errors)

        table = rows.select(["row_id", "source", "source_row"]).replace_schema_metadata()
        passed = conform_columns(user_columns(rows), self.columns)
        names = _free_names(passed.column_names, [*table.column_names, *results])
        for field, name, column in zip(passed.schema, names, passed.columns, strict=True):
            table = table.append_column(pa.field(name, field.type), column)
        for name, column in results.items():
            table = table.append_column(name, column)
        retry = bool(pc.any(pc.struct_field(found["error"], "transient")).as_py())
        return Joined(table, settled.reshape(slots, len(rows)).all(axis=0), retry)


def _marks(state: StateFolder, indexed: Indexed) -> pa.Table:
    if indexed.marks_id is None:  # a live run has yet to find them
        return pa.table([pa.nulls(indexed.rows, field.type) for field in MARKS], MARKS)
    return tables.read_table(state.index_file(indexed.marks_id))


def _media_keys(media: pa.ListArray) -> pa.ListArray:
    return pa.ListArray.from_arrays(media.offsets, media.values.field("key"))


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
