"""A job from start to end: the steps of a run, and those of a plan."""

import tempfile
from collections import Counter
from contextlib import ExitStack

from pipeline.config.job import Job, OutputConfig
from pipeline.driver.planner import Planner
from pipeline.driver.progress import Progress
from pipeline.driver.publisher import Publisher
from pipeline.driver.recorder import Recorder
from pipeline.driver.summary import Plan, Summary
from pipeline.driver.totals import add_forecasts, add_totals, count_rows
from pipeline.driver.waves import Waves
from pipeline.errors import ConfigError, MmpipeError
from pipeline.io import storage
from pipeline.io.collector import keep_records
from pipeline.planning.changes import spelled_as_stored
from pipeline.planning.commits import Commits
from pipeline.planning.resolved import ResolvedJob
from pipeline.runners.logs import logs_to
from pipeline.runners.runner import Runner
from pipeline.sources import discover
from pipeline.state.answers import AnswerStore
from pipeline.state.damage import retry_after_damage
from pipeline.state.folder import StateFolder
from pipeline.state.lease import Claim, Lease, live_holder
from pipeline.state.manifest import Manifest


def run(job: Job, runner: Runner | None = None, summary: Summary | None = None) -> Summary:
    """A caller that passes `summary` keeps it when the run raises."""
    if job.output is None:
        raise ConfigError("The job names no output: pass --output or set output.uri.")
    state, progress = _state_folder(job.output), Progress()
    runner, summary = runner or Runner(), summary or Summary()
    recorder = Recorder(job, state, summary, progress)

    def steps() -> None:
        with ExitStack() as stack:
            planner, claim = _take_output(job, state, progress, stack)  # list the input, and lock the output
            stack.enter_context(recorder.logging())  # begin _run.log, and this run's record
            planner.review()  # find damaged files and replaced media
            publisher, waves = Publisher(planner, claim, recorder), Waves(planner, stack, runner)
            try:
                waves.answer(publisher, summary)  # index, group, infer and assemble, a few shards at a time
            finally:
                count_rows(summary, planner)
            publisher.remove_rows(summary)  # those that have left the input
            add_totals(summary, planner, waves)
            summary.find_slowest_stage(waves.busy)
            publisher.finish(summary)  # write _summary.json, then _SUCCESS

    with recorder.recording_failure():
        retry_after_damage(state, progress.say, steps)
    return summary


def plan(job: Job, runner: Runner | None = None) -> Plan:
    """Index into the output's state, where a run finds it again, or else into a temporary folder."""
    progress = Progress()

    def steps() -> Plan:
        planner = _make_planner(job, state, _load_manifest(state), progress)
        if not live_holder(state):
            planner.review()
        with ExitStack() as stack:
            waves = Waves(planner, stack, runner or Runner())
            result = waves.plan()
            add_totals(result, planner, waves)
        add_forecasts(result, planner)
        return result

    with tempfile.TemporaryDirectory(prefix="mmpipe-") as scratch, logs_to(None):
        state = _state_folder(job.output) if job.output else StateFolder(scratch)
        return retry_after_damage(state, progress.say, steps)


def _take_output(job: Job, state: StateFolder, progress: Progress, stack: ExitStack) -> tuple[Planner, Claim]:
    """The job is checked before the output is locked, and again if another run published in between."""
    stored = _load_manifest(state)
    keep_records(stack)
    planner = _make_planner(job, state, stored, progress)
    claim = stack.enter_context(Lease(state, job.run.lease_seconds, lambda: str(progress.current or "starting")))
    if not stored.files.are_current(state):
        planner = _make_planner(job, state, Manifest.load(state), progress)
    keep_records(stack)
    return planner, claim


def _state_folder(config: OutputConfig) -> StateFolder:
    return StateFolder(storage.absolute(config.uri), config.state and storage.absolute(config.state))


def _load_manifest(state: StateFolder) -> Manifest:
    try:
        return Manifest.load(state)
    except OSError as error:
        raise ConfigError(f"The job's output cannot be read: {error}.") from None


def _make_planner(job: Job, state: StateFolder, stored: Manifest, progress: Progress) -> Planner:
    """Writes nothing until the job is known to fit the output."""
    skipped: Counter[str] = Counter()
    previous = [entry.shard for entry in stored.entries.values()]
    shards = discover(job.input, previous, job.own_folders, skipped, job.media)
    commits = Commits(state, stored)
    resolved = commits.rename(ResolvedJob.resolve(spelled_as_stored(job, stored)))
    planner = Planner(resolved, state, stored, shards, skipped, progress)
    state.create()
    commits.save()
    if (earlier := StateFolder(state.output, stored.answers).answers) != state.answers:
        try:
            AnswerStore(state.answers).copy_from(AnswerStore(earlier))
        except OSError as error:
            if not job.run.update:
                raise MmpipeError(
                    f"output.state has changed, and the answers in {earlier} cannot be copied ({error}): "
                    "fix that, or pass --update to go on without them."
                ) from None
    return planner
