"""The rows that a call answered: to convert, or to look at."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.driver.summary import Summary
from pipeline.errors import ConfigError
from pipeline.io import storage
from pipeline.io.schemas import MARKS
from pipeline.notebook.origins import Origins
from pipeline.report.figures import read_summary
from pipeline.report.rows import choose_task, was_skipped
from pipeline.report.status import Settled, Snapshot
from pipeline.report.thumbnails import RowMedia, make_thumbnails, media_indexes
from pipeline.stages import output
from pipeline.tasks.columns import as_text
from pipeline.tasks.kinds import kind_of

if TYPE_CHECKING:
    import pandas as pd
    import ray.data

    from pipeline.report.evaluation import Evaluation

_SHOWN_ROWS = 50
_PICTURES_A_ROW = 4
_CHARACTERS = 1000


class Result:
    """The job's output rows, in input order. A notebook shows the first ones beside their pictures."""

    def __init__(self, summary: Summary, uri: str, stays: bool) -> None:
        self.summary = summary
        self._snapshot, self._stays = Snapshot(uri), stays
        self._html, self._origins = "", None
        if not stays:  # the folder is reused or removed
            self.to_arrow()
            self._repr_html_()
            self._origins = Origins(self._snapshot, scratch=os.path.dirname(uri))

    @classmethod
    def read(cls, output: str | os.PathLike[str]) -> Result:
        """The output of a run that has ended."""
        uri = storage.absolute(os.fspath(output))
        if (stored := read_summary(Snapshot(uri))) is None:
            raise ConfigError(f"No run has ended in {storage.redact(uri)}: `mmpipe status` shows how far it has come.")
        return cls(
            Summary(**{each.name: stored[each.name] for each in fields(Summary) if each.name in stored}), uri, True
        )

    @cached_property
    def _parts(self) -> list[Settled]:
        return list(self._snapshot.settled(self._snapshot.shards))

    def to_arrow(self) -> pa.Table:
        return pa.concat_tables(part.rows for part in self._parts) if self._parts else pa.table({})

    def to_pandas(self) -> pd.DataFrame:
        return self.to_arrow().to_pandas(maps_as_pydicts="strict")

    def to_ray(self) -> ray.data.Dataset:
        import ray.data

        if not self._stays or self.summary.stopped:
            return ray.data.from_arrow(self.to_arrow())
        names = (output.part_name(shard.shard.name) for shard in self._snapshot.shards)
        return ray.data.read_parquet([storage.join(self._snapshot.state.output, name) for name in names])

    def probabilities(self, task: str | None = None) -> pd.DataFrame:
        """A column for each of a task's choices, with the rows of `to_pandas`. A row with no answer has NaN."""
        task = choose_task(self._snapshot, task, "task=")
        if not (choices := self._snapshot.tasks[task].get("choices")):
            raise ConfigError(f"Task {task!r} has no choices.")
        shares = pc.struct_field(self.to_arrow()[f"{task}_info"], "probabilities")
        return pa.table({choice: pc.map_lookup(shares, choice, "first") for choice in choices}).to_pandas()

    def evaluate(self, truth: str, task: str | Sequence[str] = ()) -> Evaluation:
        """Score a task's answers against the column `truth`, or set two tasks side by side."""
        from pipeline.report.evaluate import evaluate

        evaluation = evaluate(self._snapshot, self._parts, truth, [task] if isinstance(task, str) else task)
        indexes = self._origins.indexes if self._origins else media_indexes(self._snapshot)
        return evaluation.with_pictures(self._snapshot, indexes)

    def _with_media(self) -> Iterator[pa.Table]:
        """The rows as the data of another call."""
        return (self._origins or Origins(self._snapshot)).attach(self.to_arrow())

    def __len__(self) -> int:
        return len(self.to_arrow()) if self.summary.stopped else self.summary.rows

    def __repr__(self) -> str:
        return f"<Result: {_counts(self.summary)}>"

    def _repr_html_(self) -> str:
        self._html = self._html or _render(self._snapshot, self.summary)
        return self._html


def _counts(summary: Summary) -> str:
    return (
        f"{summary.rows:,} rows, {summary.rows_failed:,} failed; "
        f"{summary.media_encoded:,} media encoded, {summary.requests_generated:,} requests generated"
    )


def _render(snapshot: Snapshot, summary: Summary) -> str:
    rows: list[tuple[dict[str, Any], RowMedia]] = []
    for shard in snapshot.shards:
        if (wanted := _SHOWN_ROWS - len(rows)) and (
            index := snapshot.read_index(shard.indexed.scan_id, ["place", "media"])
        ):
            for settled in snapshot.settled([shard]):
                found = (RowMedia.of(shard, scanned) for scanned in index.take(settled.positions[:wanted]).to_pylist())
                rows += zip(_readable(snapshot, settled.rows[:wanted]).to_pylist(), found, strict=True)
    keys = {info.key for _, media in rows for info in media.infos[:_PICTURES_A_ROW]}
    thumbnails = make_thumbnails(snapshot, [media for _, media in rows], keys)
    marks = MARKS.names if "dedupe" in snapshot.manifest.settings else []
    lines = [_row("th", ["", "row_id", *map(_text, [*marks, *snapshot.tasks])])]
    for row, media in rows:
        pictures = [thumbnails.pictures.get(info.key) for info in media.infos[:_PICTURES_A_ROW]]
        images = "".join(f'<img src="{url}" alt="" style="max-height:96px">' for url in pictures if url)
        cells = [_text(row[name]) for name in ("row_id", *marks)] + [_answer(row, name) for name in snapshot.tasks]
        lines.append(_row("td", [images or (_text(row["error"]["message"]) if marks and row["error"] else ""), *cells]))
    shown = f"The first {len(rows)} of " if len(rows) < summary.rows else ""
    notes = " ".join(
        filter(None, [f"{shown}{_counts(summary)}.", summary.failure, summary.stopped, thumbnails.problem])
    )
    # The classes keep MathJax from reading dollar signs in answers as formulas.
    return f'<div class="tex2jax_ignore mathjax_ignore"><table>{"".join(lines)}</table><p>{_text(notes)}</p></div>'


def _readable(snapshot: Snapshot, rows: pa.Table) -> pa.Table:
    return rows.drop_columns([name for name, task in snapshot.tasks.items() if not kind_of(task).generates])


def _answer(row: dict[str, Any], task: str) -> str:
    info = row[f"{task}_info"]
    if info["error"]:
        return f"<em>{_text(info['error']['message'])}</em>"
    if was_skipped(info):
        return "<em>skipped</em>"
    share = dict(info.get("probabilities") or ()).get(row[task]) if "probabilities" in info else None
    return _text(row.get(task, "(vectors)")) + ("" if share is None else f" <small>{share:.0%}</small>")


def _row(tag: str, cells: list[str]) -> str:
    return (
        "<tr>"
        + "".join(f'<{tag} style="text-align:left;white-space:pre-wrap">{cell}</{tag}>' for cell in cells)
        + "</tr>"
    )


def _text(value: object) -> str:
    text = as_text(value) or ""
    return escape(text[:_CHARACTERS] + "\N{HORIZONTAL ELLIPSIS}" * (len(text) > _CHARACTERS))
