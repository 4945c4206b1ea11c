"""Rows as the model will get them, without Ray or a model."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from PIL import Image

from pipeline import storage
from pipeline.errors import RowError, ShardError
from pipeline.job import Job
from pipeline.media import decode
from pipeline.records import MediaInfo, Message, Shard
from pipeline.schemas import USER_PREFIX
from pipeline.sources import discover
from pipeline.stages.scan import fetch_media, scan_batches
from pipeline.tasks.prompts import Prompter, last_question

if TYPE_CHECKING:
    import numpy as np


@dataclass
class PreviewRow:
    row_id: str
    source: str
    source_row: int
    columns: dict[str, Any]
    infos: list[MediaInfo]
    error: dict[str, Any] | None
    messages: dict[str, list[Message]] = field(default_factory=dict)  # by task
    media: list["np.ndarray"] = field(default_factory=list)  # decoded, one for each of `infos`

    def as_record(self) -> dict[str, Any]:
        return {
            "row_id": self.row_id,
            "source": self.source,
            "source_row": self.source_row,
            "prompts": {task: last_question(messages) for task, messages in self.messages.items()},
            "media": [{"key": info.key, "width": info.width, "height": info.height} for info in self.infos],
            "error": self.error and {"code": self.error["code"], "message": self.error["message"]},
        }

    def __str__(self) -> str:
        lines = [f"{self.source} row {self.source_row} ({self.row_id})"]
        for info in self.infos:
            size = f"{info.width}x{info.height}" if info.kind == "image" else f"{info.width:,} samples"
            lines.append(f"  {info.kind}: {size} {info.key}")
        lines += [f"  {task}: {last_question(messages)!r}" for task, messages in self.messages.items()]
        if self.error:
            lines.append(f"  error: {self.error['code']}: {self.error['message']}")
        return "\n".join(lines)

    def save_images(self, folder: str) -> None:
        for info, pixels in zip(self.infos, self.media, strict=False):
            if info.kind == "image":
                file = io.BytesIO()
                Image.fromarray(pixels).save(file, "PNG")
                storage.write_bytes(storage.join(folder, f"{info.key}.png"), file.getvalue())


def preview_rows(job: Job, rows: int, decoded: bool = True) -> Iterator[PreviewRow]:
    """The first `rows` rows, or all of them for 0. A bad shard raises after the others' rows."""
    remaining = min((count for count in (rows, job.input.limit) if count), default=None)
    prompters = [Prompter(name, task) for name, task in job.tasks.items() if not task.embedding]
    columns: dict[str, None] = {}
    faults: list[ShardError] = []
    any_good = False
    for shard in discover(job.input, skip=job.own_folders):
        try:
            for batch in scan_batches(shard, job, limit=remaining):
                for row in _preview_batch(job, shard, batch, prompters, decoded):
                    columns.update(dict.fromkeys(row.columns))
                    any_good |= row.error is None
                    yield row
                remaining = remaining and remaining - len(batch)
        except ShardError as error:
            faults.append(error)
        if remaining == 0:
            break
    if faults:
        raise faults[0]
    for prompter in prompters if any_good else ():
        prompter.check_columns(columns)


def _preview_batch(
    job: Job, shard: Shard, batch: pa.Table, prompters: list[Prompter], decoded: bool
) -> Iterator[PreviewRow]:
    records = batch.to_pylist()
    infos = {record["place"]: [MediaInfo(**media) for media in record["media"]] for record in records}
    wanted = {place: media for place, media in infos.items() if media and decoded}
    fetched = dict(fetch_media(shard, job, wanted, None)) if wanted else {}
    has_prompts = any(record["messages"] for record in records)
    for record in records:
        columns = {
            name.removeprefix(USER_PREFIX): value for name, value in record.items() if name.startswith(USER_PREFIX)
        }
        place = record["place"]
        row = PreviewRow(
            record["row_id"], record["source"], record["source_row"], columns, infos[place], record["error"]
        )
        try:
            for prompter in prompters:
                if has_prompts or job.tasks[prompter.name].prompt is not None:
                    kinds = [info.kind for info in row.infos]
                    row.messages[prompter.name] = prompter.conversation(columns, kinds, record["messages"])
            encoded = fetched.get(place, [])
            if isinstance(encoded, RowError):
                raise encoded
            row.media = [decode(data, info.kind, job.media) for data, info in zip(encoded, row.infos, strict=False)]
        except RowError as error:
            row.error = row.error or error.as_record()
        yield row
