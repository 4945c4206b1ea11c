"""Which rows of an output file are new: those that the file before it lacked, or gave another result."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.io import tables

Failure = dict[str, Any]  # a row's FAILURE_COLUMNS

FAILURE_COLUMNS = ["row_id", "source", "source_row", "error"]
NAMED_FAILURES = 1000  # in one run's log and record


@dataclass(frozen=True)
class News:
    rows: int = 0
    failed: int = 0
    failures: list[Failure] = field(default_factory=list)  # the first of them


def find_news(rows: pa.Table, earlier_uri: str | None, tasks: Collection[str]) -> News:
    texts = [name for name in tasks if _is_plain(rows.schema.field(name).type)]
    columns = ["row_id", "media_keys", "error", *texts, *(f"{name}_info" for name in tasks)]
    new = rows.select(FAILURE_COLUMNS)
    if earlier_uri:
        with suppress(FileNotFoundError, tables.DamagedFile):
            earlier = tables.read_table(earlier_uri, columns)
            new = new.filter(pc.invert(pc.is_in(_results(rows.select(columns)), _results(earlier))))
    failed = new.filter(pc.is_valid(new["error"]))
    return News(len(new), len(failed), first_failures(failed))


def first_failures(failed: pa.Table) -> list[Failure]:
    return failed[:NAMED_FAILURES].to_pylist()


def _results(rows: pa.Table) -> pa.Array:
    """One text for each row. A failed row's result is its code alone, since a retry may word the message anew."""
    flat, text = rows.flatten(), pa.large_string()
    outcome = [flat[own.name].cast(text) for own in flat.schema if _is_plain(own.type)]
    media = pc.binary_join(rows["media_keys"], ",").cast(text)
    return _joined(
        flat["row_id"].cast(text), media, tables.first_valid(flat["error.code"].cast(text), _joined(*outcome))
    )


def _joined(*texts: pa.ChunkedArray) -> pa.Array:
    return tables.whole(pc.binary_join_element_wise(*texts, pa.scalar("/", pa.large_string()), null_handling="replace"))


def _is_plain(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_integer(kind))
