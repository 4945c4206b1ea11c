"""Fill a summary or a plan with the figures that cover the whole input."""

from functools import partial

from pipeline.driver.planner import Planner
from pipeline.driver.summary import Plan, Totals
from pipeline.driver.waves import Waves
from pipeline.runners import dataflow
from pipeline.state.distinct import count_distinct, stored_counts, to_count


def count_rows(totals: Totals, planner: Planner) -> None:
    totals.count(planner.entries, planner.unreadable, planner.skipped)


def add_totals(totals: Totals, planner: Planner, waves: Waves) -> None:
    count_rows(totals, planner)
    shards = to_count([entry.indexed for entry in planner.entries if entry.indexed])
    counts = stored_counts(planner.state, shards)
    if counts is None:
        waves.connect()
        with planner.progress.stage("group"):
            [counts] = dataflow.each([shards], partial(count_distinct, planner.state))
    totals.media_unique = min(counts["media_unique"], totals.media_refs)  # above some millions they are estimates
    totals.requests_unique = min(counts["requests_unique"], totals.requests)
    if waves.placement:
        totals.engine, totals.encoder_mode = waves.placement.backend, waves.placement.mode
    totals.set_seconds(planner.progress.timings())


def add_forecasts(plan: Plan, planner: Planner) -> None:
    """How many rows a run would remove and, for a sample, what all the rows would cost."""
    config = planner.resolved.job.input
    plan.requests_waiting = sum(entry.indexed.waiting for entry in planner.entries if entry.indexed)
    if planner.removals.are_allowed or not plan.failure:
        plan.rows_removed = planner.removals.losses().total()
    if config.sample and plan.rows:
        scale = sum(entry.indexed.rows_seen for entry in planner.entries if entry.indexed) / plan.rows
        scale = 1 / config.sample if config.filter or config.limit else scale
        names = ("rows", "rows_failed", "media_to_encode", "requests_to_generate", "prompt_tokens")
        plan.estimate = {name: round(getattr(plan, name) * scale) for name in names}
