"""A job from start to end: index, group, infer, assemble, in waves."""

import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from pipeline import output, storage
from pipeline.errors import ConfigError, MmpipeError
from pipeline.job import Job
from pipeline.planner import Planner
from pipeline.progress import Progress, Stage
from pipeline.publisher import Publisher
from pipeline.recipe import Recipe
from pipeline.records import Shard
from pipeline.runtime import dataflow
from pipeline.runtime.chatter import chatter_to
from pipeline.runtime.compaction import merge_answers
from pipeline.runtime.host import Host
from pipeline.runtime.inference import engine_spec
from pipeline.runtime.metrics import Metrics
from pipeline.runtime.placement import Placement
from pipeline.sources import discover
from pipeline.stages.parcels import Parcel
from pipeline.state.answers import AnswerStore
from pipeline.state.census import count_distinct, stored_counts
from pipeline.state.folder import StateFolder
from pipeline.state.lease import Lease
from pipeline.state.manifest import Entry, Manifest
from pipeline.summary import Plan, Summary, Totals

_PASSES = 6  # over one wave: a dead engine's last answers, or a changed shard's work, take another
_ERROR_SAMPLE = 100  # results before run.max_error_rate applies


def run(job: Job, host: Host | None = None) -> Summary:
    if job.output is None:
        raise ConfigError("The job names no output: pass --output or set output.uri.")
    started, progress = time.monotonic(), Progress()
    state = _state_folder(job.output.uri, job.output.state)
    stored = _load_manifest(state)
    shards = _discover(job, stored)
    recipe = Recipe.resolve(job)
    planner = Planner(recipe, state, stored, shards, progress)
    state.create()
    with (
        Lease(state, job.run.lease_seconds, lambda: str(progress.current or "starting")) as claim,
        chatter_to(storage.join(state.output, output.LOG)),
        ExitStack() as stack,
    ):
        if (latest := Manifest.load(state)) != stored:  # the last holder published while we waited
            planner = Planner(recipe, state, latest, _discover(job, latest), progress)
        publisher = Publisher(planner, claim)
        flow = _Flow(planner, stack, host or Host())
        for wave in flow.waves():
            flow.finish_wave(wave, publisher)
        flow.mark()
        if outdated := publisher.outdated():
            flow.finish_wave(outdated, publisher)

        summary = Summary(output=storage.redact(state.output))
        for name in ("media_encoded", "requests_generated", "prompt_tokens", "completion_tokens"):
            setattr(summary, name, flow.counts[name])
        flow.add_totals(summary, started)
        summary.find_slowest_stage(flow.busy)
        publisher.finish(summary)
    return summary


def plan(job: Job) -> Plan:
    """Index into the output's state, where a run finds it again, or else into a temporary folder."""
    started, progress = time.monotonic(), Progress()
    with tempfile.TemporaryDirectory(prefix="mmpipe-") as scratch, chatter_to(None), ExitStack() as stack:
        state = _state_folder(job.output.uri, job.output.state) if job.output else StateFolder(scratch)
        stored = _load_manifest(state)
        shards = _discover(job, stored)
        planner = Planner(Recipe.resolve(job), state, stored, shards, progress)
        state.create()
        flow = _Flow(planner, stack, Host())
        waiting = [entry for wave in flow.waves(whole=True) for entry in wave]
        flow.mark()
        work = [part for _, part in planner.group(waiting, None)]
        placement = flow.connect() if work else None
        result = Plan(
            media_to_encode=sum(part.media for part in work),
            requests_to_generate=sum(part.requests for part in work),
            prompt_tokens=sum(part.prompt_tokens for part in work),
            max_completion_tokens=sum(part.max_tokens for part in work),
            context_length=engine_spec(planner.recipe, placement, work).context_length if placement else 0,
        )
        flow.add_totals(result, started)
    if job.input.sample and result.rows:
        scale = sum(entry.indexed.rows_seen for entry in planner.entries if entry.indexed) / result.rows
        scale = 1 / job.input.sample if job.input.filter or job.input.limit else scale
        names = ("rows", "rows_failed", "media_to_encode", "requests_to_generate", "prompt_tokens")
        result.estimate = {name: round(getattr(result, name) * scale) for name in names}
    return result


def _state_folder(uri: str, shared: str | None) -> StateFolder:
    return StateFolder(storage.absolute(uri), shared and storage.absolute(shared))


def _load_manifest(state: StateFolder) -> Manifest:
    try:
        return Manifest.load(state)
    except OSError as error:
        raise ConfigError(f"The job's output cannot be read: {error}.") from None


def _discover(job: Job, stored: Manifest) -> list[Shard]:
    return discover(job.input, [entry.shard for entry in stored.entries.values()], skip=job.own_folders)


class _Flow:
    """Ray is joined on first need, so a run with nothing to do never starts it."""

    def __init__(self, planner: Planner, stack: ExitStack, host: Host) -> None:
        self._planner, self._stack, self._host = planner, stack, host
        self._recipe, self._state, self._progress = planner.recipe, planner.state, planner.progress
        self.counts: Counter[str] = Counter()
        self.busy: dict[str, float] = {}
        self._metrics = Metrics(self._state.output, planner.manifest, self.counts)
        self._joined = False
        self._placement: Placement | None = None

    def connect(self) -> Placement | None:
        """Join Ray and check that the job fits it. A job that only dedupes has no placement."""
        if not self._joined:
            with self._progress.stage("start"):
                self._host.join(self._recipe, self._state, self._stack)
                self._stack.enter_context(self._metrics.exported())
                if self._recipe.model:
                    self._placement = self._host.place(self._recipe, self._progress.say)
                else:
                    self._progress.say("The job names no model, so it only marks the copies among its rows.")
            self._joined = True
        return self._placement

    def mark(self) -> None:
        if self._planner.needs_marks:
            self.connect()
            self._planner.mark()

    def waves(self, whole: bool = False) -> Iterator[list[Entry]]:
        if not all(map(self._planner.is_done, self._planner.manifest.entries.values())) or self._recipe.job.input.limit:
            self.connect()
            yield from self._planner.waves(whole)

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

    def add_totals(self, totals: Totals, started: float) -> None:
        entries = self._planner.entries
        totals.count(entries)
        totals.shards_failed |= self._planner.unreadable
        shards = [entry.indexed for entry in entries if entry.indexed]
        counts = stored_counts(self._state, shards)
        if counts is None:
            self.connect()
            with self._progress.stage("group"):
                [counts] = dataflow.each([shards], partial(count_distinct, self._state))
        totals.media_unique, totals.requests_unique = counts["media_unique"], counts["requests_unique"]
        if self._placement:
            totals.engine, totals.encoder_mode = self._placement.backend, self._placement.mode
        seconds = dict.fromkeys(("start", "index", "group"), 0.0)
        if isinstance(totals, Summary):
            seconds |= {"infer": 0.0, "assemble": 0.0}
        seconds |= self._progress.seconds | {"total": time.monotonic() - started}
        totals.seconds = {name: round(value, 2) for name, value in seconds.items()}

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
