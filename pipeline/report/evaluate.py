"""Compare one or two tasks' answers with a column of right answers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from pipeline.config.names import column_of, find_column, read_field, require_column
from pipeline.errors import ConfigError, require
from pipeline.report import scores
from pipeline.report.evaluation import Evaluation
from pipeline.report.rows import choose_task, column_values, input_names, require_one_answer, was_skipped
from pipeline.report.status import Settled, Snapshot
from pipeline.tasks.kinds import kind_of

EXAMPLES = 48


@dataclass(slots=True)
class _Scored:
    answer: Any
    truth: Any
    confidence: float  # 0 if the task gives none
    shares: dict[str, float]  # the probability of each choice
    right: bool = False


class _Tally:
    """One task's answers, or one field of them: `receipt.total`."""

    def __init__(self, snapshot: Snapshot, name: str | None) -> None:
        self.task = choose_task(snapshot, name and (column_of(name, snapshot.tasks) or name))
        self._field = name.partition(".")[2] if name and not find_column(name, snapshot.tasks) else ""
        self.name = f"{self.task}.{self._field}" if self._field else self.task
        self._snapshot, settings = snapshot, snapshot.tasks[self.task]
        require_one_answer(snapshot, self.task, "evaluated")
        self._choices = kind_of(settings).labels(settings)
        self.rows: dict[str, _Scored] = {}  # by row id
        self._apart = {"rows_failed": 0, "rows_skipped": 0, "rows_without_truth": 0}

    def add(self, settled: Settled, truths: Sequence[Any]) -> None:
        answers = _read(self._snapshot, settled, self.task, self._field, "--task")
        infos = column_values(self._snapshot, settled, f"{self.task}_info")
        for row_id, answer, info, truth in zip(settled.rows["row_id"].to_pylist(), answers, infos, truths, strict=True):
            if info["error"]:
                self._apart["rows_failed"] += 1
            elif was_skipped(info):
                self._apart["rows_skipped"] += 1
            elif truth is None or truth != truth or not str(truth).strip():
                self._apart["rows_without_truth"] += 1
            else:
                shares = info.get("probabilities") or {}
                own = read_field(info, f"confidence.{self._field}") if self._field else info.get("lowest_probability")
                self.rows[row_id] = _Scored(answer, truth, shares.get(answer, own) or 0, shares)

    def score(self) -> scores.Figures:
        rows = list(self.rows.values())
        total = sum(shard.indexed.rows for shard in self._snapshot.shards)
        apart = self._apart | {"rows_waiting": total - len(rows) - sum(self._apart.values())}
        if not rows:
            counts = ", ".join(f"{count:,} {name[5:].replace('_', ' ')}" for name, count in apart.items())
            raise ConfigError(f"No row has both a truth and an answer to {self.name!r} ({counts}).")
        answers, truths = [row.answer for row in rows], [row.truth for row in rows]
        if choices := self._choices:
            truths = scores.as_choices(truths, choices)
            right = [answer == truth for answer, truth in zip(answers, truths, strict=True)]
            wanted = f"a choice of {self.name!r} ({', '.join(choices[:20])}): name a column that holds their own words"
            more = self._unmatchable([truth for truth in truths if truth not in choices], wanted)
            more["confusion"] = scores.confusion(answers, truths)
            more |= scores.separation([row.shares for row in rows], truths, choices)
        else:
            right = list(map(scores.matches, answers, truths))
            more = scores.text_scores(answers, truths, right)
            if scores.are_numbers(answers):
                wanted = f"a number or a boolean, as {self.name!r} is: write them like -1234.5, true or no"
                more |= self._unmatchable([truth for truth in truths if scores.as_number(truth) is None], wanted)
        if any(confidences := [row.confidence for row in rows]):
            more["by_threshold"] = scores.by_threshold(confidences, right)
        for row, good in zip(rows, right, strict=True):
            row.right = good
        return {"task": self.name, "rows": len(rows), **apart, **scores.accuracy(right), **more}

    def _unmatchable(self, strays: Sequence[Any], wanted: str) -> scores.Figures:
        """`strays` are the truths that no answer could equal."""
        if len(strays) == len(self.rows):
            raise ConfigError(f"No truth, such as {str(strays[0])[:80]!r}, is {wanted}.")
        return {"rows_unmatchable": len(strays)}


def evaluate(snapshot: Snapshot, parts: Iterable[Settled], truth: str, tasks: Sequence[str]) -> Evaluation:
    """`parts` are the snapshot's settled rows. No task stands for the only one."""
    require(len(tasks) <= 2, "At most two tasks can be set side by side.")
    tallies = [_Tally(snapshot, name) for name in tasks] or [_Tally(snapshot, None)]
    for settled in parts:
        truths = _read(snapshot, settled, *_truth_column(snapshot, settled, truth, tallies), "--truth")
        for tally in tallies:
            tally.add(settled, truths)
    figures = [tally.score() for tally in tallies]
    shared = {
        row_id: [tally.rows[row_id] for tally in tallies] for row_id in tallies[0].rows if row_id in tallies[-1].rows
    }
    paired = None
    if len(tallies) == 1:
        notable = [row_id for row_id, [row] in shared.items() if not row.right]
    else:
        notable = [row_id for row_id, (one, other) in shared.items() if one.right != other.right]
        paired = scores.paired_test(*([rows[at].right for rows in shared.values()] for at in (0, 1)))
    examples = [
        {"row_id": row_id, "truth": str(shared[row_id][0].truth), "answers": [row.answer for row in shared[row_id]]}
        for row_id in notable[:EXAMPLES]
    ]
    return Evaluation(truth, figures, paired, examples)


def _truth_column(snapshot: Snapshot, settled: Settled, truth: str, tallies: Sequence[_Tally]) -> tuple[str, str]:
    """A column and a field in it. The input's names come first, as a task often has the name of its truth."""
    names = {name: name for name in settled.rows.column_names if name not in {tally.task for tally in tallies}}
    names |= {own: name for name, own in input_names(snapshot, settled).items()}
    if (found := column_of(truth, names)) is None:
        require_column(truth, names, "--truth", "the output")
    return names[found or truth], "" if find_column(truth, names) else truth.partition(".")[2]


def _read(snapshot: Snapshot, settled: Settled, column: str, field: str, flag: str) -> list[Any]:
    """Refuses a field that the column lacks, and anything but single values."""
    kind, name = settled.rows.schema.field(column).type, column
    for part in filter(None, field.split(".")):
        inner = {each.name: each.type for each in getattr(kind, "fields", ())}
        require(bool(inner), f"{flag} names a field of {name!r}, which has none.")
        require_column(part, inner, flag, name)
        kind, name = inner[find_column(part, inner) or part], f"{name}.{part}"
    if kind.num_fields:
        advice = f"name one of its fields, such as {name}.{kind[0].name}" if hasattr(kind, "fields") else "it is a list"
        raise ConfigError(f"{flag} needs a single value for each row, and {name!r} holds several: {advice}.")
    values = column_values(snapshot, settled, column)
    values = [read_field(value, field) for value in values] if field else values
    if pa.types.is_float32(kind):  # its 12.1 is not a double's
        values = pa.array(values, kind).cast(pa.string()).cast(pa.float64()).to_pylist()
    return [value.decode(errors="replace") if isinstance(value, bytes) else value for value in values]
