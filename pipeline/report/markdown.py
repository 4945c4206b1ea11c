"""One task's answers as a Markdown file for each document, with its pages in order."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

from pipeline.io import storage
from pipeline.io.keys import hash_values
from pipeline.media.containers import DOCUMENT, VIDEO
from pipeline.report.export import Selection, check_target, writing
from pipeline.report.rows import choose_task, input_names, reading_job, require_one_answer, was_skipped
from pipeline.sources.cuts import Cutter
from pipeline.sources.filenames import is_media
from pipeline.tasks.columns import as_text

Row = dict[str, Any]


def export_markdown(uri: str, folder: str, task: str | None = None, where: str | None = None) -> dict[str, Any]:
    selection, target = Selection(uri, where), storage.absolute(folder)
    snapshot = selection.snapshot
    task = choose_task(snapshot, task)
    require_one_answer(snapshot, task, "exported")
    check_target(snapshot, target, is_folder=True)
    names: set[str] = set()
    for (source, source_row), pages in groupby(_rows(selection, task), itemgetter("source", "source_row")):
        name = _name(source, source_row, names)
        with writing(storage.join(target, name)) as file:
            file.write("\n\n".join(_paragraphs(list(pages))).encode() + b"\n")
    return selection.counts(target) | {"files": len(names)}


def _rows(selection: Selection, task: str) -> Iterator[Row]:
    """Under fixed names, since a task may be called `page`."""
    job = reading_job(selection.snapshot)
    paged = DOCUMENT in Cutter.of(job.input, job.media).splits
    columns = {"source": "source", "source_row": "source_row", "answer": task, "info": f"{task}_info"}
    for settled in selection.parts(task):
        inputs = input_names(selection.snapshot, settled)
        columns |= {own: name for name, own in inputs.items() if paged and own in ("page", "pages")}
        for row in selection.records(settled, list(columns.values())):
            yield {own: row[name] for own, name in columns.items()}


def _name(source: str, source_row: int, taken: set[str]) -> str:
    """The input's path, kept inside the folder. A table or a tar becomes a folder of its rows."""
    parts = [part if part.strip(".") else "_" for part in source.split("/")]
    stem = "/".join(parts if is_media(source, (DOCUMENT, VIDEO)) else [*parts, str(source_row)])
    if f"{stem}.md" in taken:
        stem += f"-{hash_values(source)}"
    taken.add(f"{stem}.md")
    return f"{stem}.md"


def _paragraphs(rows: list[Row]) -> Iterator[str]:
    """A comment stands before each page, and says why any text is short or missing."""
    last = 0
    for row in rows:
        page, info = row.get("page"), row["info"]
        notes = []
        if page:
            yield from _gap(last + 1, page - 1)
            last, notes = page, [f"page {page}"]
        if info["error"]:
            notes.append(f"failed ({info['error']['code']})")
        elif was_skipped(info) or info["finish_reason"] == "length":
            notes.append("skipped" if was_skipped(info) else "cut short")
        if notes:
            yield f"<!-- {': '.join(notes)} -->"
        if text := as_text(row["answer"]):
            yield text
    if last:
        yield from _gap(last + 1, rows[-1]["pages"])


def _gap(first: int, last: int) -> Iterator[str]:
    if first <= last:
        yield f"<!-- {f'page {first}' if first == last else f'pages {first} to {last}'}: not exported -->"
