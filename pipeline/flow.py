"""A job from start to end: index, group, infer, assemble, in waves."""

import tempfile
import time
from contextlib import ExitStack
from functools import partial

from pipeline import output, storage
from pipeline.errors import ConfigError
from pipeline.job import Job
from pipeline.planner import Planner
from pipeline.progress import Progress
from pipeline.publisher import Publisher
from pipeline.recipe import Recipe
from pipeline.records import Shard
from pipeline.runtime import dataflow
from pipeline.runtime.chatter import chatter_to
from pipeline.runtime.host import Host
from pipeline.sources import discover
from pipeline.state.census import count_distinct, stored_counts
from pipeline.state.folder import StateFolder
from pipeline.state.lease import Lease
from pipeline.state.manifest import Manifest
from pipeline.summary import Plan, Summary, Totals
from pipeline.waves import Waves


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
        waves = Waves(planner, stack, host or Host())
        summary = Summary(output=storage.redact(state.output))
        waves.answer(publisher, summary)
        _add_totals(summary, planner, waves, started)
        summary.find_slowest_stage(waves.busy)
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
        waves = Waves(planner, stack, Host())
        result = waves.plan()
        _add_totals(result, planner, waves, started)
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


def _add_totals(totals: Totals, planner: Planner, waves: Waves, started: float) -> None:
    entries = planner.entries
    totals.count(entries)
    totals.shards_failed |= planner.unreadable
    shards = [entry.indexed for entry in entries if entry.indexed]
    counts = stored_counts(planner.state, shards)
    if counts is None:
        waves.connect()
        with planner.progress.stage("group"):
            [counts] = dataflow.each([shards], partial(count_distinct, planner.state))
    totals.media_unique, totals.requests_unique = counts["media_unique"], counts["requests_unique"]
    if waves.placement:
        totals.engine, totals.encoder_mode = waves.placement.backend, waves.placement.mode
    seconds = dict.fromkeys(("start", "index", "group"), 0.0)
    if isinstance(totals, Summary):
        seconds |= {"infer": 0.0, "assemble": 0.0}
    seconds |= planner.progress.seconds | {"total": time.monotonic() - started}
    totals.seconds = {name: round(value, 2) for name, value in seconds.items()}
