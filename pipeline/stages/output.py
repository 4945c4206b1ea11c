"""The output folder: its file names, its one schema, and a shard's rows joined to their answers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.io import storage, tables
from pipeline.io.keys import hash_values
from pipeline.io.schemas import MARKS, user_columns
from pipeline.sources import conform_columns, unify_columns
from pipeline.state.folder import StateFolder
from pipeline.state.manifest import Entry, Indexed, Published, decode_schema
from pipeline.tasks.attempts import outcomes_of
from pipeline.tasks.columns import by_task, public_errors, slots, task_columns
from pipeline.tasks.prompts import MEDIA_INFO

SUCCESS = "_SUCCESS"
SUMMARY = "_summary.json"
LOG = "_run.log"
_PART = re.compile(r"part-[\w-]*-[0-9a-f]{12}\.parquet")


@lru_cache(1 << 20)
def part_name(shard_name: str) -> str:
    """Repeatable, and sorted much as the shards are."""
    readable = re.sub(r"[^A-Za-z0-9]+", "_", shard_name)[-120:]
    return f"part-{readable}-{hash_values(shard_name)[:12]}.parquet"


def list_files(output: str) -> tuple[dict[str, int], list[str]]:
    """Our Parquet files with their sizes, and any others that a reader of the folder would take for data."""
    listed = storage.walk(output, lambda name: not name.startswith(("_", ".")), 1)
    ours = {name: entry.size for name, entry in sorted(listed.items()) if _PART.fullmatch(name)}
    return ours, sorted(listed.keys() - ours.keys())


@dataclass(frozen=True)
class File:
    """An output file as a run finds it."""

    rows: int
    published: Published | None  # its record, if it has one and fits it
    damaged: bool = False


def inspect_files(output: str, sizes: Mapping[str, int], entries: Iterable[Entry]) -> dict[str, File]:
    """By name. Only a file whose size is not on record is opened."""
    records = {part_name(entry.shard.name): entry for entry in entries}
    files = {}
    for name, entry in records.items():
        if name in sizes and (record := entry.published) and record.size is not None:
            fits = record.size == sizes[name]
            files[name] = File(record.rows, record if fits else None, not fits)

    def inspect(name: str) -> File:
        try:
            with tables.open_parquet(storage.join(output, name)) as parquet:
                rows = parquet.metadata.num_rows
        except (tables.DamagedFile, FileNotFoundError):
            return File(0, None, damaged=True)
        if not ((entry := records.get(name)) and entry.published):
            return File(rows, None)
        scan_id = entry.indexed.scan_id if entry.indexed else None
        return File(rows, replace(entry.published, rows=rows, size=sizes[name], scan_id=scan_id))

    unknown = [name for name in sizes if name not in files]
    return files | dict(zip(unknown, tables.in_threads(inspect, unknown), strict=True))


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
    retry: bool  # some failures are temporary


@dataclass(frozen=True)
class OutputFormat:
    columns: pa.Schema  # the user's, unified over all shards
    settings: Mapping[str, Any]  # as in the manifest

    def join(self, state: StateFolder, indexed: Indexed, answers: pa.Table) -> Joined:
        rows = tables.read_table(state.index_file(indexed.scan_id))
        requests = tables.read_table(state.index_file(indexed.asked_id), ["task", "key", "place", "error", "transform"])
        found, tasks = outcomes_of(requests, answers), self.settings["tasks"]
        count = sum(map(slots, tasks.values()))

        results = {"media_keys": _media_keys(rows["media"].combine_chunks())}
        if MEDIA_INFO in rows.column_names:
            results[MEDIA_INFO] = rows[MEDIA_INFO]
        if dedupe := self.settings.get("dedupe"):
            marks = _marks(state, indexed)
            results |= dict(zip(marks.column_names, marks.columns, strict=True))
            if dedupe["near"] == "reuse":
                lenders = marks["representative"].take(np.tile(np.arange(len(rows)), count))
                found = found.append_column("reused_from", pc.if_else(pc.is_null(requests["place"]), lenders, None))
        errors = [public_errors(rows["error"])]
        for name, own in by_task(tasks, found).items():
            results[name], results[f"{name}_info"] = task_columns(tasks[name], own)
            errors.append(results[f"{name}_info"].field("error"))
        results["error"] = reduce(tables.first_valid, errors)

        first = {name: rows[name] for name in ("row_id", "source", "source_row")}
        passed = conform_columns(user_columns(rows), self.columns)
        names = _free_names(passed.column_names, [*first, *results])
        table = pa.table(first | dict(zip(names, passed.columns, strict=True)) | results)
        retry = bool(pc.any(pc.struct_field(found["error"], "transient")).as_py())
        return Joined(table, found["settled"].to_numpy().reshape(count, len(rows)).all(axis=0), retry)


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
