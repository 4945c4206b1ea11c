"""An output as it stands, finished or not. Reads without Ray, and takes no lease."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline import output, storage, tables
from pipeline.errors import ConfigError
from pipeline.state.answers import AnswerStore
from pipeline.state.lease import live_holder
from pipeline.state.manifest import open_output

_FAILURE_COLUMNS = ["row_id", "source", "source_row", "error"]


@dataclass
class Status:
    state: str  # running, finished or unfinished
    progress: str | None  # of the live run
    shards: int
    shards_published: int = 0
    rows: int = 0  # in the shards that are indexed
    rows_answered: int = 0
    rows_failed: int = 0
    errors: dict[str, int] = field(default_factory=dict)  # rows by code
    failed_rows: list[dict[str, Any]] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        waiting = self.rows - self.rows_answered - self.rows_failed
        lines = [
            f"State   {self.state}" + (f" ({self.progress})" if self.progress else ""),
            f"Shards  {self.shards_published:,} of {self.shards:,} published",
            f"Rows    {self.rows_answered:,} answered, {self.rows_failed:,} failed, {waiting:,} indexed and waiting",
        ]
        if self.errors:
            lines.append("Errors  " + ", ".join(f"{code} {count:,}" for code, count in self.errors.items()))
        lines += [f"  {row['source']} row {row['source_row']}: {row['error']['message']}" for row in self.failed_rows]
        return "\n".join(lines)


def read_status(uri: str, listed: int, export: str | None = None) -> Status:
    """Lists up to `listed` failed rows (0 for all). `export` is a folder for the rows that are settled."""
    state, manifest = open_output(uri)
    if export is not None and storage.absolute(export) == state.output:
        raise ConfigError("--answers needs a folder of its own, not the job's output.")
    holder = live_holder(state)
    finished = output.SUCCESS in storage.list_names(state.output)
    name = "running" if holder else "finished" if finished else "unfinished"
    status = Status(name, holder["progress"] if holder else None, len(manifest.entries))
    entries = list(manifest.entries.values())
    columns = output.unified_columns(entries)
    layouts = output.layouts(entries, columns)
    tasks = {task: settings["choices"] for task, settings in manifest.settings.get("tasks", {}).items()}
    codes: Counter[str] = Counter()
    for entry in entries:
        if not entry.indexed:
            continue
        part = output.part_name(entry.shard.name)
        status.rows += entry.indexed.rows
        if entry.published and entry.published.layout == layouts[entry.shard.name]:
            status.shards_published += 1
            if not entry.published.rows_failed and export is None:
                status.rows_answered += entry.indexed.rows
                continue
            rows = tables.read_table(storage.join(state.output, part), _FAILURE_COLUMNS if export is None else None)
        else:
            keys = tables.read_table(state.index_file(entry.indexed.requests_id), ["key"])["key"]
            answers = AnswerStore(state.answers).look_up(keys)
            joined = output.OutputFormat(columns, tasks).join(state, entry.indexed, answers)
            rows = joined.table.filter(pa.array(joined.answered, pa.bool_()))
        if export is not None:
            storage.write_bytes(storage.join(export, part), tables.to_parquet(rows))
        failed = rows.select(_FAILURE_COLUMNS).filter(pc.is_valid(rows["error"]))
        status.rows_failed += len(failed)
        status.rows_answered += len(rows) - len(failed)
        codes.update(pc.struct_field(failed["error"], "code").to_pylist())
        status.failed_rows += failed.slice(0, listed - len(status.failed_rows) if listed else None).to_pylist()
    status.errors = dict(codes.most_common())
    return status
