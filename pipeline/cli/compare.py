"""Check on your own rows that a separate encoder pool gives the same answers as the unmodified model."""

import argparse

from pipeline.cli.shared import add_job, add_rows, job_of, show


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_job(parser)
    add_rows(parser, 8, "rows to compare")


def execute(arguments: argparse.Namespace) -> None:
    job = job_of(arguments)
    for name in job.tasks:
        job.models_of(name)  # refuses a job with no model before the slow imports
    from pipeline.checks.compare import compare

    comparison = compare(job, arguments.rows)
    failure = None if comparison.agrees else "The answers differ; encoder.mode: engine runs the model unmodified."
    show(arguments, comparison, comparison.as_record(), failure)
