"""The figures of an evaluation: as JSON, as text, and as HTML for a notebook or the report."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from pipeline.report.distributions import MAX_LABELS
from pipeline.report.status import Snapshot
from pipeline.report.templates import load_template
from pipeline.report.thumbnails import MediaIndex, first_pictures
from pipeline.tasks.columns import as_text

Table = tuple[str, list[list[str]]]  # a title and rows of cells, of which the first row is the heading

_PRINTED_EXAMPLES = 10
_CELL_CHARACTERS = 60


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


_count = "{:,}".format
_LINES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "rows": ("Rows scored", _count),
    "rows_failed": ("Failed, not scored", _count),
    "rows_skipped": ("Skipped, not scored", _count),
    "rows_without_truth": ("Without truth, not scored", _count),
    "rows_waiting": ("Waiting, not scored", _count),
    "rows_unmatchable": ("No answer could match, so wrong", _count),
    "accuracy": ("Accuracy", _percent),
    "interval": ("95% interval", lambda ends: " to ".join(map(_percent, ends))),
    "auc": ("AUC", "{:.3f}".format),
    "exact": ("Exactly the same text", _percent),
    "edit_similarity": ("Edit similarity", _percent),
    "character_error_rate": ("Character error rate", _percent),
}


@dataclass(frozen=True, repr=False)
class Evaluation:
    truth: str
    tasks: list[dict[str, Any]]  # the figures of each
    paired: dict[str, Any] | None  # for two tasks
    examples: list[dict[str, Any]]  # the first rows that one task got wrong, or that only one of two got right
    pictures: dict[str, str] = field(default_factory=dict)  # data URLs by row id
    picture_problem: str | None = None

    @property
    def rows(self) -> int:
        return self.tasks[0]["rows"]

    @property
    def accuracy(self) -> float:
        return self.tasks[0]["accuracy"]

    def as_dict(self) -> dict[str, Any]:
        second = {"second": self.tasks[1], "paired": self.paired} if self.paired else {}
        return {"truth": self.truth, **self.tasks[0], **second, "examples": self.examples}

    def with_pictures(self, snapshot: Snapshot, indexes: Iterable[MediaIndex]) -> "Evaluation":
        found = first_pictures(snapshot, indexes, [each["row_id"] for each in self.examples])
        return replace(self, pictures=found.pictures, picture_problem=found.problem)

    def sections(self) -> list[list[Table]]:
        """The main figures, and then each task's details."""
        return [list(self._overview()), *(list(_details(task)) for task in self.tasks)]

    def _overview(self) -> Iterator[Table]:
        lines = [["", *(task["task"] for task in self.tasks)]]
        for name, (label, write) in _LINES.items():
            values = [task.get(name) for task in self.tasks]
            if any(values) or (values.count(None) < len(values) and not name.startswith("rows_")):
                lines.append([label, *("-" if value is None else write(value) for value in values)])
        yield f"Answers against {self.truth}", lines
        if paired := self.paired:
            first, second = (task["task"] for task in self.tasks)
            heading = ["Rows that both answered", f"Only {first} right", f"Only {second} right", "p"]
            counts = (_count(paired[name]) for name in ("rows", "only_first_right", "only_second_right"))
            yield "Paired test", [heading, [*counts, f"{paired['p_value']:.2g}"]]

    def example_table(self, most: int | None = None) -> Table:
        if self.paired:
            title = "Rows that only one task got right"
            total = self.paired["only_first_right"] + self.paired["only_second_right"]
        else:
            title, total = "Wrong answers", self.rows - self.tasks[0]["right"]
        rows = [
            [each["row_id"], each["truth"], *(as_text(answer) or "" for answer in each["answers"])]
            for each in self.examples[:most]
        ]
        heading = ["row_id", self.truth, *(task["task"] for task in self.tasks)]
        return title + (f": the first {len(rows)} of {total:,}" if len(rows) < total else ""), [heading, *rows]

    def __repr__(self) -> str:
        tables = [*chain(*self.sections()), *([self.example_table(_PRINTED_EXAMPLES)] if self.examples else [])]
        return "\n\n".join(f"{title}\n{_aligned(rows)}" for title, rows in tables)

    def _repr_html_(self) -> str:
        return load_template("evaluation.html").render(evaluation=self)


def _details(task: dict[str, Any]) -> Iterator[Table]:
    name, confusion = task["task"], task.get("confusion", {})
    answers = [*confusion, *sorted(set(chain(*confusion.values())) - set(confusion))]
    if confusion and len(answers) <= MAX_LABELS + 1:
        rows = [[truth, *(_count(row.get(answer, 0)) for answer in answers)] for truth, row in confusion.items()]
        yield f"{name}: a row for each truth, a column for each answer", [["", *answers], *rows]
    if levels := task.get("by_threshold"):
        rows = [[f"{each['threshold']:g}", _percent(each["coverage"]), _percent(each["precision"])] for each in levels]
        yield f"{name}: keeping only the surer answers", [["Probability from", "Coverage", "Precision"], *rows]
    if choices := task.get("by_choice"):
        rows = [
            [choice, f"{each['auc']:.3f}", str(each["best_threshold"]), _percent(each["accuracy"])]
            for choice, each in choices.items()
        ]
        yield f"{name}: each choice against the rest", [["Choice", "AUC", "Best threshold", "Accuracy there"], *rows]


def _aligned(rows: list[list[str]]) -> str:
    rows = [[_one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows)


def _one_line(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _CELL_CHARACTERS else text[: _CELL_CHARACTERS - 3] + "..."
