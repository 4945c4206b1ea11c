"""The `metadata.csv` or the like that describes a folder's pictures."""

import functools
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from pipeline.config.input import InputConfig
from pipeline.config.names import find_column
from pipeline.sources.base import READ_FAULTS, Damage, Record, is_damage
from pipeline.sources.cells import LONGEST_PATH
from pipeline.sources.filenames import is_media
from pipeline.sources.formats import format_of_name, reader_class
from pipeline.sources.roles import media_rank

_FILE_COLUMNS = ("file_name", "image", "image_path", "file_path", "path", "file", "audio", "name")


@dataclass(frozen=True)
class Metadata:
    rows: list[Record]
    by_file: dict[str, list[Record]]  # by path from the metadata's folder; rows that name no file are under ""
    types: dict[str, pa.DataType]


def is_metadata(name: str) -> bool:
    return posixpath.basename(name).lower().startswith("metadata.") and format_of_name(name) not in (None, "zip")


@functools.lru_cache(maxsize=4)
def read_metadata(uri: str, version: str, config: InputConfig) -> Metadata | None:
    """None if the table does not name one file a row. Bundles that share it read it once in a process."""
    name = posixpath.basename(uri)
    try:
        with reader_class(format_of_name(name) or "jsonl")(uri, name, {}, config) as reader:
            rows = [
                Record(name, record.row, record.row, dict(record.values), record.label, record.error)
                for record in reader.records()
            ]
            declared = reader.empty_columns()
    except READ_FAULTS as error:
        if not is_damage(error):
            raise
        raise Damage(f"{name} is unreadable: {error}") from None
    by_file: dict[str, list[Record]] = {}
    for record in rows:
        target = named_file(record.values)
        by_file.setdefault(target and _tidy(target), []).append(record)
    if not any(by_file):
        return None
    return Metadata(
        rows, by_file, {field.name: field.type for field in declared.schema} if declared is not None else {}
    )


def named_file(values: Mapping[str, Any]) -> str:
    """The file that the row describes."""
    cells = (values[column] for name in _FILE_COLUMNS if (column := find_column(name, values)))
    return next((cell.strip() for cell in cells if isinstance(cell, str) and len(cell) < LONGEST_PATH), "")


def further_files(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The column and path of each picture or clip that the row names besides its own, such as a mask."""
    paths = [
        (column, _tidy(item))
        for column, cell in values.items()
        for item in (cell if isinstance(cell, list) else [cell])
        if isinstance(item, str) and len(item) < LONGEST_PATH and is_media(item.strip()) and "://" not in item
    ]
    if paths:
        own = _tidy(named_file(values))
        yield from ((column, path) for column, path in paths if path != own)


def is_media_column(column: str) -> bool:
    """`image_2`, `conditioning_image`, or `mask_file_name` as Hugging Face's loaders spell it."""
    return media_rank(column) is not None or column.removesuffix("s").endswith(("_file_name", "_image"))


def _tidy(path: str) -> str:
    return posixpath.normpath(path.strip().replace("\\", "/"))
