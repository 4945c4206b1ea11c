"""Rows as the model will get them, without Ray or weights."""

import io
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from PIL import Image

from pipeline.checks.early import rehearse
from pipeline.config.job import Job
from pipeline.errors import ConfigError, RowError, ShardError
from pipeline.io import storage
from pipeline.io.schemas import ROWS, user_columns
from pipeline.media import decode
from pipeline.media.sniff import KINDS
from pipeline.records import MediaInfo, Message, Shard
from pipeline.sources import discover
from pipeline.stages.requests import build_requests
from pipeline.stages.scan import fetch_media, scan_batches
from pipeline.tasks.earlier import EarlierAnswers, NotYetKnown, SkipRow
from pipeline.tasks.kinds import check_columns, kind_of
from pipeline.tasks.prompts import Prompter, text_of

if TYPE_CHECKING:
    import numpy as np


@dataclass
class PreviewRow:
    row_id: str
    source: str
    source_row: int
    infos: list[MediaInfo]
    error: dict[str, Any] | None
    messages: dict[str, list[Message]] = field(default_factory=dict)  # by task
    media: list["np.ndarray"] = field(default_factory=list)  # decoded, one for each of `infos`
    skipped: list[str] = field(default_factory=list)  # tasks
    waiting: dict[str, str] = field(default_factory=dict)  # tasks that depend on answers, with their prompts as written

    def as_record(self) -> dict[str, Any]:
        return {
            "row_id": self.row_id,
            "source": self.source,
            "source_row": self.source_row,
            "prompts": {task: text_of(messages[-1]) for task, messages in self.messages.items()} | self.waiting,
            "earlier_turns": {
                task: [{"role": message["role"], "text": text_of(message)} for message in messages[:-1]]
                for task, messages in self.messages.items()
            },
            "skipped": self.skipped,
            "waiting": list(self.waiting),
            "media": [{"key": info.key, "width": info.width, "height": info.height} for info in self.infos],
            "error": self.error and {"code": self.error["code"], "message": self.error["message"]},
        }

    def __str__(self) -> str:
        lines = [f"{self.source} row {self.source_row} ({self.row_id})"]
        for info in self.infos:
            lines.append(f"  {info.kind}: {KINDS[info.kind].describe(info)} {info.key}")
        for task, messages in self.messages.items():
            lines += [f"  {task} ({message['role']}): {text_of(message)!r}" for message in messages[:-1]]
            lines.append(f"  {task}: {text_of(messages[-1])!r}")
        lines += [f"  {task} (waits for other answers): {text!r}" for task, text in self.waiting.items()]
        lines += [f"  {task}: skipped" for task in self.skipped]
        if self.error:
            lines.append(f"  error: {self.error['code']}: {self.error['message']}")
        return "\n".join(lines)

    def save_images(self, folder: str) -> None:
        for info, pixels in zip(self.infos, self.media, strict=False):
            if KINDS[info.kind].IS_PICTURE:
                file = io.BytesIO()
                Image.fromarray(pixels).save(file, "PNG")
                storage.write_bytes(storage.join(folder, f"{info.key}.png"), file.getvalue())


def preview_rows(job: Job, rows: int, decoded: bool = True) -> Iterator[PreviewRow]:
    """The first `rows` rows, or all of them for 0. A bad shard raises after the others' rows.

    Warnings, and the counts of what was left out, go to standard error.
    """
    remaining = min((count for count in (rows, job.input.limit) if count), default=None)
    previewer = _Previewer(job, decoded)
    faults: list[ShardError] = []
    files, members = Counter[str](), Counter[str]()
    for shard in discover(job.input, skip=job.own_folders, skipped=files, media=job.media):
        try:
            for batch in scan_batches(shard, job, limit=remaining, skipped=members):
                yield from previewer.rows(shard, batch)
                remaining = remaining and remaining - len(batch)
        except ShardError as error:
            faults.append(error)
        if remaining == 0:
            break
    for what, counts in (("Files", files), ("Members of the archives read", members)):
        if counts.total():
            kinds = ", ".join(f"{count:,} {kind or 'without a suffix'}" for kind, count in counts.most_common())
            _say(f"{what} that were left out: {kinds}.")
    if faults:
        raise faults[0]
    previewer.check_prompts()


def _say(message: str) -> None:
    print("".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in message), file=sys.stderr)


class _Previewer:
    def __init__(self, job: Job, decoded: bool) -> None:
        self._job, self._decoded = job, decoded
        self._prompters = [Prompter(name, task) for name, task in job.tasks.items() if kind_of(vars(task)).has_prompt]
        self._resolved = rehearse(job, _say)
        self._columns: dict[str, None] = {}
        self._any_read = self._has_prompts = False

    def rows(self, shard: Shard, batch: pa.Table) -> Iterator[PreviewRow]:
        records = batch.select(ROWS.names).to_pylist()
        self._columns.update(dict.fromkeys(user_columns(batch).column_names))
        self._any_read |= any(record["error"] is None for record in records)
        self._has_prompts |= any(record["messages"] for record in records)
        infos = {record["place"]: [MediaInfo(**media) for media in record["media"]] for record in records}
        wanted = {place: media for place, media in infos.items() if media and self._decoded}
        fetched = dict(fetch_media(shard, self._job, wanted, None)) if wanted else {}
        unknown = [EarlierAnswers(self._job.tasks, lambda _: None, 0)] * len(batch)
        asking = [
            (prompter, list(prompter.columns_of(batch, unknown)))
            for prompter in self._prompters
            if self._has_prompts or self._job.tasks[prompter.name].prompt is not None
        ]
        refusals = build_requests(batch, self._resolved)["error"].to_pylist() if self._resolved else []
        for at, record in enumerate(records):
            place, error = record["place"], record["error"] or next(filter(None, refusals[at :: len(records)]), None)
            row = PreviewRow(record["row_id"], record["source"], record["source_row"], infos[place], error)
            try:
                for prompter, columns in asking:
                    self._ask(row, prompter, columns[at], record["messages"])
                encoded = fetched.get(place, [])
                if isinstance(encoded, RowError):
                    raise encoded
                pairs = zip(encoded, row.infos, strict=False)
                row.media = [decode(data, info.kind, self._job.media) for data, info in pairs]
            except RowError as refusal:
                row.error = row.error or refusal.as_record()
            yield row

    def _ask(self, row: PreviewRow, prompter: Prompter, columns: dict[str, Any], own: str | None) -> None:
        try:
            row.messages[prompter.name] = prompter.conversation(columns, [info.kind for info in row.infos], own)
        except SkipRow:
            row.skipped.append(prompter.name)
        except NotYetKnown:
            row.waiting[prompter.name] = self._job.tasks[prompter.name].prompt or ""

    def check_prompts(self) -> None:
        """Refuse a job whose prompts do not fit the rows that were read."""
        if not self._any_read:
            return
        for warning in check_columns(self._job, self._columns):
            _say(warning)
        for prompter in self._prompters:
            if self._job.tasks[prompter.name].prompt is None and not (self._has_prompts or self._job.only_dedupes):
                raise ConfigError(f"The input holds no prompts: pass --prompt or set tasks.{prompter.name}.prompt.")
