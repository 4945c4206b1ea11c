"""Delta Lake's live files, from the `deltalake` library."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import deltalake
import numpy as np
import pyarrow as pa

from pipeline.io import storage
from pipeline.sources.base import read_partitions
from pipeline.sources.formats.changes import Changes, pack_deleted
from pipeline.sources.lakes.files import LiveFile, parquet_file, store_options


def live_files(folder: str, log: list[str]) -> Iterator[LiveFile]:
    table = deltalake.DeltaTable(folder, storage_options=store_options(folder))
    names = None
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        names = dict(_names(pa.struct(pa.schema(table.schema().to_arrow())), ""))
    deleted = {}
    if "deletionVectors" in (table.protocol().reader_features or ()):
        for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
            for uri, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
                rows = np.flatnonzero(~kept.values.to_numpy(zero_copy_only=False))
                deleted[unquote(uri).removeprefix(unquote(table.table_uri).rstrip("/") + "/")] = pack_deleted(rows)
    actions = pa.table(table.get_add_actions())
    wanted = [name for name in ("path", "partition") if name in actions.column_names]
    files = {unquote(action["path"]): action.get("partition") or {} for action in actions.select(wanted).to_pylist()}
    if lost := deleted.keys() - files.keys():
        raise ValueError(f"a deletion vector is for {min(lost)}, which is not one of its files")
    for path, partition in files.items():
        in_path = read_partitions(path)
        constants = {name: _as_text(value) for name, value in partition.items() if name not in in_path}
        uri = storage.absolute(path if "://" in path or path.startswith("/") else storage.join(folder, path))
        yield parquet_file(uri, Changes(deleted.get(path, ""), names, constants))


def _names(kind: pa.DataType, above: str) -> Iterator[tuple[str, str]]:
    """Each field's path as it is stored, and its name."""
    for field in map(kind.field, range(kind.num_fields)):
        stored = (field.metadata or {}).get(b"delta.columnMapping.physicalName")
        if stored:
            yield above + stored.decode(), field.name
        yield from _names(field.type, f"{above}{stored.decode()}." if stored else above)


def _as_text(value: Any) -> str | None:
    """As a folder's name would give it."""
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)
