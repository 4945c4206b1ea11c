"""Tables, data sets and lists of pictures, written as Parquet shards that a job can read."""

import io
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from pipeline.config.job import Job
from pipeline.errors import ConfigError
from pipeline.io import storage, tables
from pipeline.notebook.result import Result
from pipeline.sources.labels import note_labels
from pipeline.sources.roles import HEAD_ROWS, Roles, gather_evidence, media_rank

_BATCH_ROWS = 64
SHARD_BYTES, SHARD_ROWS = 64 << 20, 10_000
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def stage(data: Any, folder: str, limit: int | None) -> None:
    names = []
    with unreadable_as_table():
        for number, shard in enumerate(_shards(_first(_batches(data, limit), limit))):
            _refuse_bare_answers(shard)
            names.append(f"{number:06}.parquet")
            write_unless_same(storage.join(folder, names[-1]), tables.to_parquet(shard))
    if not names:
        raise ConfigError("The data has no rows.")
    storage.remove([storage.join(folder, name) for name in set(storage.list_names(folder)) - set(names)])


def reading_staged(job: Job, folder: str) -> Job:
    """The job, pointed at the shards in a folder."""
    base = job.input.base or os.getcwd()
    return replace(job, input=replace(job.input, uri=folder, format="parquet", exclude=(), base=base))


def write_unless_same(uri: str, content: bytes) -> None:
    """A shard whose bytes are there already is left as it is, so that its index stays valid."""
    with suppress(FileNotFoundError):
        if storage.read_bytes(uri) == content:
            return
    storage.write_bytes(uri, content)


@contextmanager
def unreadable_as_table() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OverflowError) as error:
        raise ConfigError(f"The data cannot be read as a table: {error}.") from None


def _refuse_bare_answers(table: pa.Table) -> None:
    """An output's rows have keys in place of their media, which may have left no path behind."""
    if {"row_id", "source", "media_keys"} <= set(table.column_names):
        rows = table.drop_columns("source")[:HEAD_ROWS].to_pylist()
        columns = Roles(None, gather_evidence(rows)).among(tuple(rows[0]) if rows else ())
        if any(row["media_keys"] for row in rows) and not (columns.media or columns.texts):
            raise ConfigError(
                "The data is a table of answers without their media: pass the Result itself, "
                "or drop its media_keys column to ask about its text alone."
            )


def _is(data: object, module: str, *names: str) -> bool:
    """Without importing a library that the user has not."""
    return module in sys.modules and isinstance(data, tuple(getattr(sys.modules[module], name) for name in names))


def _batches(data: Any, limit: int | None) -> Iterable[pa.Table]:
    if isinstance(data, Result):
        return data._with_media()
    if isinstance(data, pa.Table | pa.RecordBatch):
        return (pa.table(data).slice(start, _BATCH_ROWS) for start in range(0, len(data), _BATCH_ROWS))
    if _is(data, "pandas", "DataFrame"):
        named = data.reset_index() if any(data.index.names) else data
        return (_from_frame(named.iloc[start : start + _BATCH_ROWS]) for start in range(0, len(data), _BATCH_ROWS))
    if _is(data, "ray.data", "Dataset"):
        dataset = data.limit(limit or sys.maxsize)
        dataset.context.execution_options.preserve_order = True
        return map(from_ray, dataset.iter_batches(batch_size=_BATCH_ROWS, batch_format="pyarrow"))
    if _is(data, "datasets", "Dataset", "IterableDataset"):
        from datasets.table import embed_table_storage

        return map(embed_table_storage, data.with_format("arrow").iter(_BATCH_ROWS))
    if isinstance(data, Image.Image):
        data = [data]
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        splits = " Pick one of its splits." if _is(data, "datasets", "DatasetDict", "IterableDatasetDict") else ""
        raise ConfigError(
            "The data must be a URI, a Result, a pandas or Arrow table, a Ray or Hugging Face data set, "
            f"or a list of images or rows, not {type(data).__name__}.{splits}"
        )
    rows = (row if isinstance(row, Mapping) else {"image": row} for row in islice(data, limit))
    return map(_from_rows, iter(lambda: list(islice(rows, _BATCH_ROWS)), []))


def _from_rows(rows: list[Mapping[str, Any]]) -> pa.Table:
    names = dict.fromkeys(chain.from_iterable(rows))
    return pa.table({str(name): [_cell(row.get(name)) for row in rows] for name in names})


def _from_frame(frame: Any) -> pa.Table:
    columns = [column.map(_cell) if column.dtype == object else column for _, column in frame.items()]
    return pa.table([pa.array(column, from_pandas=True) for column in columns], list(map(str, frame.columns)))


def from_ray(batch: pa.Table, media: Collection[str] = ()) -> pa.Table:
    """Ray keeps decoded pictures as tensors, and PIL images as pickles. `media` is the job's `input.media`."""
    for field in batch.schema:
        if isinstance(field.type, pa.ExtensionType):
            is_tensor = "tensor" in field.type.extension_name
            values = [value for chunk in batch[field.name].chunks for value in chunk.to_numpy(zero_copy_only=False)]
            if field.name in media or (media_rank(field.name) or ("",))[0] == "image":
                values = list(map(_grey_picture, values))
            cells = [_cell(value) for value in values]
            if is_tensor:
                cells = [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in cells]
            batch = tables.with_column(batch, field.name, pa.array(cells))
    return batch


def _grey_picture(value: Any) -> Any:
    """Only its column's name tells a grey picture from any other matrix."""
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] in ((1,), (2,)):
        return Image.fromarray(value[..., 0] if value.shape[2] == 1 else value)
    is_grey = isinstance(value, np.ndarray) and value.ndim == 2 and value.dtype in (np.uint8, np.uint16, np.bool_)
    return Image.fromarray(value) if is_grey else value


def _cell(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] in (3, 4):
        value = Image.fromarray(value)
    if isinstance(value, Image.Image):
        file = io.BytesIO()
        if value.mode in _PNG_MODES:
            value.save(file, "PNG", compress_level=1, exif=value.getexif())
        else:
            value.save(file, "TIFF", exif=value.getexif())
        return file.getvalue()
    if isinstance(value, list | tuple):
        return list(map(_cell, value))
    if isinstance(value, Mapping):
        return {key: _cell(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _first(batches: Iterable[pa.Table], limit: int | None) -> Iterator[pa.Table]:
    left = limit or sys.maxsize
    for batch in batches:
        yield note_labels(batch.slice(0, min(left, len(batch)))).replace_schema_metadata()
        if (left := left - len(batch)) <= 0:
            return


def _shards(batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    for batch in batches:
        held.append(batch)
        if sum(part.nbytes for part in held) >= SHARD_BYTES or sum(map(len, held)) >= SHARD_ROWS:
            yield pa.concat_tables(held, promote_options="permissive")
            held = []
    if held:
        yield pa.concat_tables(held, promote_options="permissive")
