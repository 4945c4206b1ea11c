"""How one task's answers are distributed, gathered a shard at a time."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.report.rows import has_answer
from pipeline.tasks.kinds import kind_of

MAX_LABELS = 20  # bars in one chart
_MAX_BINS = 24


@dataclass(frozen=True)
class Bar:
    label: str
    value: float


class TaskFigures:
    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        self.name = name
        self.prompt: str | None = settings.get("prompt")
        kind = kind_of(settings)
        labels = kind.labels(settings)
        self.has_choices, self.generates = bool(labels), kind.generates
        self.answered = 0
        self.failed = 0
        self.skipped = 0
        self.cut_short = 0
        self.retried = 0
        self.escalated = 0 if settings.get("cascade") else None
        self._retries = bool(settings.get("retry"))
        self._lengths: Counter[int] = Counter()  # answers by their tokens
        # None once free text has shown too many different answers to be labels.
        self._labels: Counter[str] | None = None if labels is None else Counter(dict.fromkeys(labels, 0))

    def add(self, rows: pa.Table) -> None:
        infos = rows[f"{self.name}_info"]
        good, failed = has_answer(infos), len(rows) - pc.struct_field(infos, "error").null_count
        lengths, reasons = (
            pc.struct_field(infos, name).filter(good) for name in ("completion_tokens", "finish_reason")
        )
        self.answered += len(lengths)
        self.failed += failed
        self.skipped += len(rows) - len(lengths) - failed
        self.cut_short += _tally(reasons).get("length", 0)
        if self._retries:
            self.retried += _tally(pc.greater(pc.struct_field(infos, "attempts"), 1)).get(True, 0)
        if self.escalated is not None:
            self.escalated += _tally(pc.struct_field(infos, "escalated").filter(good)).get(True, 0)
        self._lengths.update(_tally(lengths))
        if self._labels is not None:
            self._labels.update(_tally(rows[self.name].filter(good)))
            if not self.has_choices and len(self._labels) > MAX_LABELS:
                self._labels = None

    @property
    def labels(self) -> list[Bar]:
        """The task's choices, or free text that keeps to a few short answers. Commonest first."""
        if self._labels is None:
            return []
        repeats = 4 * len(self._labels) <= self.answered
        if not self.has_choices and not (repeats and all(len(label) <= 40 for label in self._labels)):
            return []
        ranked = self._labels.most_common()
        bars = [Bar(label, count) for label, count in ranked[:MAX_LABELS]]
        if rest := ranked[MAX_LABELS:]:
            bars.append(Bar(f"({len(rest):,} more)", sum(count for _, count in rest)))
        return bars

    @property
    def lengths(self) -> list[Bar]:
        """Bins of equal width, from the shortest answer to the longest."""
        if self.has_choices or not self.generates or not self._lengths:
            return []
        low, high = min(self._lengths), max(self._lengths)
        widths = (step * 10**power for power in range(10) for step in (1, 2, 5))
        width = next(width for width in widths if high // width - low // width < _MAX_BINS)
        bins: Counter[int] = Counter()
        for length, count in self._lengths.items():
            bins[length // width * width] += count
        return [
            Bar(f"{start:,}" if width == 1 else f"{start:,}\N{EN DASH}{start + width - 1:,}", bins[start])
            for start in range(min(bins), high + 1, width)
        ]

    def length_at(self, share: float) -> int:
        """The fewest tokens that hold this share of the answers."""
        lengths = sorted(self._lengths)
        totals = np.cumsum([self._lengths[length] for length in lengths])
        return lengths[np.searchsorted(totals, share * totals[-1])]


def _tally(values: pa.ChunkedArray) -> dict[Any, int]:
    counted = pc.value_counts(values.drop_null())
    return dict(zip(counted.field("values").to_pylist(), counted.field("counts").to_pylist(), strict=True))
