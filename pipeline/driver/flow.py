"""A job from start to end: index, group, infer, assemble, in waves."""

import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial

from pipeline.config.job import Job
from pipeline.driver.planner import Planner
from pipeline.driver.progress import Progress
from pipeline.driver.publisher import Publisher, record_failure
from pipeline.driver.summary import Plan, Summary, Totals
from pipeline.driver.waves import Waves
from pipeline.errors import ConfigError, MmpipeError, OutputBusyError
from pipeline.io import storage
from pipeline.planning.changes import spelled_as_stored
from pipeline.planning.resolved import ResolvedJob
from pipeline.runners import dataflow
from pipeline.runners.logs import logs_to
from pipeline.runners.runner import Runner
from pipeline.sources import discover
from pipeline.stages import output
from pipeline.state.answers import AnswerStore
from pipeline.state.damage import mending
from pipeline.state.distinct import count_distinct, stored_counts
from pipeline.state.folder import StateFolder
from pipeline.state.lease import Lease, live_holder
from pipeline.state.manifest import Manifest


def run(job: Job, runner: Runner | None = None, summary: Summary | None = None) -> Summary:
    """A caller that passes `summary` keeps it when the run raises."""
    if job.output is None:
        raise ConfigError("The job names no output: pass --output or set output.uri.")
    started, progress = time.monotonic(), Progress()
    state = _state_folder(job.output.uri, job.output.state)
    summary = summary or Summary()
    summary.output = storage.redact(state.output)
    try:
        mending(state, progress.say, partial(_run, job, runner or Runner(), state, progress, summary, started))
    except (ConfigError, OutputBusyError):
        raise
    except Exception as error:
        summary.error = storage.redact(str(error) if isinstance(error, MmpipeError | OSError) else repr(error))
        summary.seconds = _seconds(summary, progress, started)
        record_failure(state, summary)
        raise
    return summary


def _run(job: Job, runner: Runner, state: StateFolder, progress: Progress, summary: Summary, started: float) -> None:
    stored = _load_manifest(state)
    planner = _make_planner(job, state, stored, progress)
    with (
        Lease(state, job.run.lease_seconds, lambda: str(progress.current or "starting")) as claim,
        logs_to(storage.join(state.output, output.LOG)),
        ExitStack() as stack,
    ):
        if (latest := Manifest.load(state)) != stored:  # the last holder published while we waited
            planner = _make_planner(job, state, latest, progress)
        planner.review()
        publisher = Publisher(planner, claim)
        waves = Waves(planner, stack, runner)
        try:
            waves.answer(publisher, summary)
        finally:
            _count_rows(summary, planner)
        publisher.remove_rows(summary)
        _add_totals(summary, planner, waves, started)
        summary.find_slowest_stage(waves.busy)
        publisher.finish(summary)


def plan(job: Job) -> Plan:
    """Index into the output's state, where a run finds it again, or else into a temporary folder."""
    started, progress = time.monotonic(), Progress()
    with tempfile.TemporaryDirectory(prefix="mmpipe-") as scratch, logs_to(None):
        state = _state_folder(job.output.uri, job.output.state) if job.output else StateFolder(scratch)
        return mending(state, progress.say, partial(_plan, job, state, progress, started))


def _plan(job: Job, state: StateFolder, progress: Progress, started: float) -> Plan:
    planner = _make_planner(job, state, _load_manifest(state), progress)
    if not live_holder(state):
        planner.review()
    with ExitStack() as stack:
        waves = Waves(planner, stack, Runner())
        result = waves.plan()
        _add_totals(result, planner, waves, started)
    if planner.removals.are_allowed or not result.failure:
        result.rows_removed = planner.removals.losses().total()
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


def _make_planner(job: Job, state: StateFolder, stored: Manifest, progress: Progress) -> Planner:
    """Writes nothing until the job is known to fit the output."""
    skipped: Counter[str] = Counter()
    shards = discover(job.input, [entry.shard for entry in stored.entries.values()], job.own_folders, skipped)
    planner = Planner(ResolvedJob.resolve(spelled_as_stored(job, stored)), state, stored, shards, skipped, progress)
    state.create()
    if (earlier := StateFolder(state.output, stored.answers).answers) != state.answers:
        try:
            AnswerStore(state.answers).copy_from(AnswerStore(earlier))
        except OSError as error:
            if not job.run.update:
                raise MmpipeError(
                    f"output.state has changed, and the answers in {earlier} cannot be copied ({error}): "
                    "mend that, or pass --update to go on without them."
                ) from None
    return planner


def _count_rows(totals: Totals, planner: Planner) -> None:
    totals.count(planner.entries, planner.unreadable, planner.skipped)


def _add_totals(totals: Totals, planner: Planner, waves: Waves, started: float) -> None:
    _count_rows(totals, planner)
    shards = [entry.indexed for entry in planner.entries if entry.indexed]
    counts = stored_counts(planner.state, shards)
    if counts is None:
        waves.connect()
        with planner.progress.stage("group"):
            [counts] = dataflow.each([shards], partial(count_distinct, planner.state))
    totals.media_unique, totals.requests_unique = counts["media_unique"], counts["requests_unique"]
    if waves.placement:
        totals.engine, totals.encoder_mode = waves.placement.backend, waves.placement.mode
    totals.seconds = _seconds(totals, planner.progress, started)


def _seconds(totals: Totals, progress: Progress, started: float) -> dict[str, float]:
    seconds = dict.fromkeys(("start", "index", "group"), 0.0)
    if isinstance(totals, Summary):
        seconds |= {"infer": 0.0, "assemble": 0.0}
    seconds |= progress.seconds | {"total": time.monotonic() - started}
    return {name: round(value, 2) for name, value in seconds.items()}
