"""The loop over a job's waves of shards: index, group, infer, assemble."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from pipeline import storage
from pipeline.errors import MmpipeError
from pipeline.planner import Planner
from pipeline.progress import Stage
from pipeline.publisher import Publisher
from pipeline.runtime.compaction import merge_answers
from pipeline.runtime.host import Host
from pipeline.runtime.inference import engine_spec
from pipeline.runtime.metrics import Metrics
from pipeline.runtime.placement import Placement
from pipeline.stages.parcels import Parcel
from pipeline.state.answers import AnswerStore
from pipeline.state.manifest import Entry
from pipeline.summary import Plan, Summary

_PASSES = 6  # over one wave: a dead engine's last answers, or a changed shard's work, take another
_ERROR_SAMPLE = 100  # results before run.max_error_rate applies


class Waves:
    """Ray is joined on first need, so a run with nothing to do never starts it."""

    def __init__(self, planner: Planner, stack: ExitStack, host: Host) -> None:
        self._planner, self._stack, self._host = planner, stack, host
        self._recipe, self._state, self._progress = planner.recipe, planner.state, planner.progress
        self.counts: Counter[str] = Counter()
        self.busy: dict[str, float] = {}
        self._metrics = Metrics(self._state.output, planner.manifest, self.counts)
        self._joined = False
        self.placement: Placement | None = None

    def connect(self) -> Placement | None:
        """Join Ray and check that the job fits it. A job that only dedupes has no placement."""
        if not self._joined:
            with self._progress.stage("start"):
                self._host.join(self._recipe, self._state, self._stack)
                self._stack.enter_context(self._metrics.exported())
                if self._recipe.model:
                    self.placement = self._host.place(self._recipe, self._progress.say)
                else:
                    self._progress.say("The job names no model, so it only marks the copies among its rows.")
            self._joined = True
        return self.placement

    def answer(self, publisher: Publisher, summary: Summary) -> None:
        """Index, answer and publish every shard that needs it, and count what that took."""
        for wave in self.waves():
            self.finish_wave(wave, publisher)
        self.mark()
        if outdated := publisher.outdated():
            self.finish_wave(outdated, publisher)
        for name in ("media_encoded", "requests_generated", "prompt_tokens", "completion_tokens"):
            setattr(summary, name, self.counts[name])

    def plan(self) -> Plan:
        """Index every shard that needs it, and count what answering them would take."""
        waiting = [entry for wave in self.waves(whole=True) for entry in wave]
        self.mark()
        work = [part for _, part in self._planner.group(waiting, None)]
        placement = self.connect() if work else None
        return Plan(
            media_to_encode=sum(part.media for part in work),
            requests_to_generate=sum(part.requests for part in work),
            prompt_tokens=sum(part.prompt_tokens for part in work),
            max_completion_tokens=sum(part.max_tokens for part in work),
            context_length=engine_spec(self._recipe, placement, work).context_length if placement else 0,
        )

    def mark(self) -> None:
        if self._planner.needs_marks:
            self.connect()
            self._planner.mark()

    def waves(self, whole: bool = False) -> Iterator[list[Entry]]:
        if not all(map(self._planner.is_done, self._planner.manifest.entries.values())) or self._recipe.job.input.limit:
            self.connect()
            yield from self._planner.waves(None if whole else self._recipe.job.run.wave_shards or 256)

    def finish_wave(self, wave: list[Entry], publisher: Publisher) -> None:
        self.connect()
        publisher.save_manifest()
        indexed = [entry.indexed for entry in wave if entry.indexed]
        self._check_error_rate(sum(part.rows_failed for part in indexed), sum(part.rows for part in indexed), "rows")
        retried = {entry.shard.name for entry in wave}
        for _ in range(_PASSES):
            self.mark()
            waiting = publisher.outdated(retried)
            if not waiting:
                return
            self._compact()
            self._answer(waiting)
            self._compact()
            if readable := [entry for entry in waiting if entry.shard.name not in self._planner.unreadable]:
                publisher.publish(readable)
            retried = set()
        if waiting := publisher.outdated():
            raise MmpipeError(f"{len(waiting)} shard(s) still lack answers after {_PASSES} passes; run again.")

    def _answer(self, entries: list[Entry]) -> None:
        folder = self._state.path("work", self._planner.run)
        storage.remove_tree(self._state.path("work"))
        work = self._planner.group(entries, folder)
        self._metrics.count_reuse(entries, work)
        if work and (placement := self.connect()):
            with self._progress.stage("infer", sum(part.requests for _, part in work), "requests") as stage:
                report = partial(self._count, stage)
                self._host.infer(self._recipe, self._state, self._planner.run, placement, work, report)
            storage.remove_tree(self._state.path("work"))

    def _count(self, stage: Stage, parcel: Parcel) -> None:
        self.counts.update(parcel.counts)
        for name, seconds in parcel.busy.items():
            self.busy[name] = self.busy.get(name, 0.0) + seconds
        stage.advance(parcel.counts["requests_generated"] + parcel.counts["requests_failed"])
        for warning in parcel.warnings:
            self._progress.say(warning)
        for name, reason in parcel.failed_shards.items():
            self._planner.drop(name, reason)
        failed = self.counts["requests_failed"]
        self._check_error_rate(failed, failed + self.counts["requests_generated"], "requests")

    def _compact(self) -> None:
        store = AnswerStore(self._state.answers)
        if files := store.to_compact():
            with self._progress.stage("compact"):
                merge_answers(store, files, self._recipe.job.run.partition_rows)

    def _check_error_rate(self, failed: int, total: int, unit: str) -> None:
        most = self._recipe.job.run.max_error_rate
        if total >= _ERROR_SAMPLE and failed > most * total:
            raise MmpipeError(
                f"{failed:,} of {total:,} {unit} failed, which is above run.max_error_rate ({most:g}); "
                "`mmpipe status` lists the errors."
            )
