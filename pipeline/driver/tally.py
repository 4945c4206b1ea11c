"""What the engines have done so far, added up from the parcels that come back."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence

from pipeline.config.run import RunConfig
from pipeline.driver.progress import Progress, Stage
from pipeline.driver.summary import Summary
from pipeline.errors import MmpipeError
from pipeline.runners.runner import Runner
from pipeline.stages.parcels import Parcel
from pipeline.state.manifest import Entry

ERROR_SAMPLE = 100  # results before run.max_error_rate stops a run early
_SUMMED = (
    *("media_encoded", "requests_generated", "requests_failed", "engine_loads"),
    *("prompt_tokens", "prompt_tokens_computed", "completion_tokens"),
)


def too_many_failed(failed: int, total: int, unit: str, limit: float) -> str | None:
    if failed <= limit * total:
        return None
    return (
        f"{failed:,} of {total:,} {unit} failed, which is above run.max_error_rate ({limit:g}): "
        "`mmpipe status` lists the errors. Mend their cause, or raise that limit."
    )


class CapReached(MmpipeError):
    """The run has spent all that it may."""


class Tally:
    """`count` runs on the chain's thread, and all else on the driver's."""

    def __init__(self, progress: Progress, config: RunConfig, runner: Runner) -> None:
        self._progress, self._config, self._runner = progress, config, runner
        self.counts: Counter[str] = Counter()
        self.busy: dict[str, float] = {}
        self.stage = Stage("infer", 0, "requests")
        self._idle: dict[str, float] = {}
        self._failed_shards: dict[str, str] = {}
        self._started = self._ended = 0.0
        self._known_failures = 0
        self._added: Counter[str] = Counter()
        self._gpus_before = self._gpus_added = runner.gpu_seconds

    def allow_for_retries(self, wave: Sequence[Entry], requests_a_row: int) -> None:
        """Requests that failed in an earlier run may fail again without raising the alarm."""
        for entry in wave:
            if entry.indexed and entry.published:
                self._known_failures += max(0, entry.published.rows_failed - entry.indexed.rows_failed) * requests_a_row

    def expect(self, requests: int) -> None:
        self._started = self._started or time.monotonic()
        self.stage.total += requests

    def count(self, parcel: Parcel) -> None:
        self._ended = time.monotonic()
        self.counts.update(parcel.counts)
        for name, seconds in parcel.busy.items():
            self.busy[name] = self.busy.get(name, 0.0) + seconds
        self._idle |= parcel.idle
        self._failed_shards.update(parcel.failed_shards)
        self.stage.advance(parcel.counts["requests_generated"] + parcel.counts["requests_failed"])
        for warning in parcel.warnings:
            self._progress.say(warning)
        # An unusable answer of a task that retries is judged with its row, once that is published.
        failed = max(0, self.counts["requests_failed"] - self.counts["requests_to_retry"] - self._known_failures)
        total, limit = failed + self.counts["requests_generated"], self._config.max_error_rate
        if total >= ERROR_SAMPLE and (alarm := too_many_failed(failed, total, "new requests", limit)):
            raise MmpipeError(alarm)
        if (cap := self._config.max_requests) and self.stage.done >= cap:
            raise CapReached(f"run.max_requests ({cap:,})")
        if (hours := self._config.max_gpu_hours) and self._runner.gpu_seconds - self._gpus_before >= 3600 * hours:
            raise CapReached(f"run.max_gpu_hours ({hours:g})")

    def take_failed_shards(self) -> Iterator[tuple[str, str]]:
        while self._failed_shards:
            yield self._failed_shards.popitem()

    def add_to(self, summary: Summary) -> None:
        """What it has not added before."""
        for name in _SUMMED:
            before, self._added[name] = self._added[name], self.counts[name]
            setattr(summary, name, getattr(summary, name) + self._added[name] - before)
        seconds, self._gpus_added = self._gpus_added, self._runner.gpu_seconds
        summary.gpu_hours += (self._gpus_added - seconds) / 3600
        summary.engine_idle_seconds = round(max(self._idle.values(), default=0.0), 2)

    def finish(self) -> None:
        if self._ended:
            self._progress.finished(self.stage, self._ended - self._started)
