"""A run's figures as Ray metrics, which the driver's node serves to Prometheus."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ray.util import metrics

from pipeline.io import storage
from pipeline.records import Shard
from pipeline.stages.group import Work
from pipeline.state.manifest import Entry, Manifest

_SECONDS = 2.0  # Ray forgets a gauge that is not set again

COUNTERS = {
    "requests_generated": "Requests that an engine answered",
    "requests_failed": "Requests that ended as an error",
    "requests_reused": "Requests served by a stored answer or by another row's",
    "media_encoded": "Media that went through a tower",
    "media_reused": "Uses of media that need no pass through a tower",
    "prompt_tokens": "Tokens in the answered prompts",
    "completion_tokens": "Tokens in the answers",
}
GAUGES = {
    "rows_indexed": "Rows in the shards indexed so far",
    "rows_published": "Rows in the output's files",
    "rows_failed": "Rows known to end as an error",
}
# A word in a Ray Data operator's name, and the queue that its results wait in.
_QUEUES = {"fetch": "fetched", "on_values": "prepared", "EncoderActor": "embeddings"}


class Metrics:
    """Reads the run's own `counts` and manifest as they change."""

    def __init__(self, output: str, manifest: Manifest, counts: Counter[str]) -> None:
        self._tags = {"output": storage.redact(output)}
        self._manifest, self._counts = manifest, counts
        self._planned: set[str] = set()

    def count_reuse(self, entries: Sequence[Entry], work: Sequence[tuple[Shard, Work]]) -> None:
        """What grouping saved these shards. A shard counts once, however many passes it takes."""
        new = {entry.shard.name: entry.indexed for entry in entries if entry.shard.name not in self._planned}
        self._planned.update(new)
        asked = [indexed for indexed in new.values() if indexed]
        left = [part for shard, part in work if shard.name in new]
        self._counts.update(
            requests_reused=max(0, sum(part.requests for part in asked) - sum(part.requests for part in left)),
            media_reused=max(0, sum(part.media_refs for part in asked) - sum(part.media for part in left)),
        )

    @contextmanager
    def exported(self) -> Iterator[None]:
        """Ray must be joined for as long as this lasts."""
        ended = threading.Event()
        thread = threading.Thread(target=self._export, args=(ended,), name="mmpipe-metrics", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _export(self, ended: threading.Event) -> None:
        counters = {name: metrics.Counter(f"mmpipe_{name}", text, ("output",)) for name, text in COUNTERS.items()}
        gauges = {name: metrics.Gauge(f"mmpipe_{name}", text, ("output",)) for name, text in GAUGES.items()}
        sent: Counter[str] = Counter()
        last = False
        while not last:
            last = ended.wait(_SECONDS)
            for name, counter in counters.items():
                if (more := self._counts[name] - sent[name]) > 0:
                    counter.inc(more, self._tags)
                    sent[name] += more
            rows = self._rows()
            for name, gauge in gauges.items():
                gauge.set(rows[name], self._tags)

    def _rows(self) -> Counter[str]:
        rows: Counter[str] = Counter()
        for entry in list(self._manifest.entries.values()):
            indexed, published = entry.indexed, entry.published
            if indexed:
                rows["rows_indexed"] += indexed.rows
                rows["rows_published"] += indexed.rows if published else 0
                rows["rows_failed"] += (published or indexed).rows_failed
        return rows


class QueueGauge:
    """Ray Data's own account of the blocks that each operator has made and the next has not finished with."""

    def __init__(self, output: str) -> None:
        self._gauge = metrics.Gauge("mmpipe_queue_bytes", "Bytes between two stages", ("output", "queue"))
        self._output, self._due = storage.redact(output), 0.0

    def update(self, held: dict[str, int]) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _SECONDS
            self.set(held)

    def set(self, held: dict[str, int]) -> None:
        for word, queue in _QUEUES.items():
            size = sum(size for operator, size in held.items() if word in operator)
            self._gauge.set(size, {"output": self._output, "queue": queue})
