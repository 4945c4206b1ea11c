"""Count what a run would do, without loading weights."""

import argparse

from pipeline.cli.shared import add_job, add_rerun_flags, job_of, show


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_job(parser)
    add_rerun_flags(parser)


def execute(arguments: argparse.Namespace) -> None:
    job = job_of(arguments)
    from pipeline.driver import flow

    plan = flow.plan(job)
    show(arguments, plan, plan.as_dict(), plan.failure)
