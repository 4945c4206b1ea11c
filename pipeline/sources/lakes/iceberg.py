"""Iceberg's live files, from the `pyiceberg` library. The table is opened from its folder, without a catalog."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from pyiceberg.io.pyarrow import _read_all_delete_files  # its public scan renumbers rows, and holds whole files
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.table import StaticTable, Table

from pipeline.io import storage
from pipeline.sources.formats.changes import Changes, pack_deleted
from pipeline.sources.lakes.files import LiveFile, parquet_file


def live_files(folder: str, log: list[str]) -> Iterator[LiveFile]:
    # Through fsspec, the library finds credentials as the rest of the job does.
    table = StaticTable.from_metadata(_current(folder, log), {"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"})
    if defaults := [field.name for field in index_by_id(table.schema()).values() if field.initial_default is not None]:
        raise ValueError(f"its column {defaults[0]} has a default value for older rows, which is not supported")
    names = _names(table)
    tasks = list(table.scan().plan_files())
    deletes = _read_all_delete_files(table.io, tasks)
    home = storage.absolute(table.location())
    for file in (task.file for task in tasks):
        if file.file_format.name != "PARQUET":
            raise ValueError(f"it has {file.file_format.name} files, and only Parquet ones are read")
        rows = [part.to_numpy() for part in deletes.get(file.file_path, ())]
        uri = storage.absolute(file.file_path)
        uri = folder + uri[len(home) :] if uri.startswith(f"{home}/") else uri  # the folder may be reached by a link
        yield parquet_file(uri, Changes(pack_deleted(np.concatenate(rows)) if rows else "", names))


def _current(folder: str, log: list[str]) -> str:
    """The metadata file that the hint names, or else the one with the highest number."""
    if len(log) > 1 and "version-hint.text" in storage.list_names(f"{folder}/metadata"):
        hint = storage.read_bytes(f"{folder}/metadata/version-hint.text").decode().strip()
        log = [name for name in log if name == hint or name.partition(".")[0] in (hint, f"v{hint}")]
        if not log:
            raise ValueError(f"version-hint.text names {hint[:80]}, which it does not have")
    numbers = {name: int(re.split(r"\D", name.removeprefix("v"))[0]) for name in log}
    highest = max(numbers.values())
    latest, *rivals = (name for name in log if numbers[name] == highest)
    if rivals:
        raise ValueError(f"either {latest} or {rivals[0]} could be current: give its catalog's one as input.uri")
    return f"{folder}/metadata/{latest}"


def _names(table: Table) -> dict[str, str] | None:
    """None if no column was ever renamed or dropped, so that files can be read as they are."""
    names = _by_id(table.schema())
    if all(_by_id(schema).items() <= names.items() for schema in table.schemas().values()):
        return None

    def mapped(fields: Iterable[Any], above: str) -> Iterator[tuple[str, str]]:
        """Files that were imported have no ids, so the table lists the names that they use."""
        for field in fields:
            for stored in field.names:
                is_wrapper = bool(above) and stored in ("element", "key", "value")
                if f"#{field.field_id}" in names:
                    yield above + stored, names[f"#{field.field_id}"]
                yield from mapped(field.fields, above if is_wrapper else f"{above}{stored}.")

    return names | dict(mapped(table.name_mapping() or (), ""))


def _by_id(schema: Schema) -> dict[str, str]:
    return {f"#{number}": field.name for number, field in index_by_id(schema).items()}
