"""Answer every row and publish the output. Running it again resumes."""

import argparse

from pipeline.cli.shared import add_job, add_rerun_flags, job_of, show
from pipeline.errors import OutputBusyError


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_job(parser)
    add_rerun_flags(parser)
    parser.add_argument("--skip-if-busy", action="store_true", help="exit 0, not 75, if another run holds the output")


def execute(arguments: argparse.Namespace) -> None:
    job = job_of(arguments)
    from pipeline.driver import flow
    from pipeline.driver.summary import Summary
    from pipeline.io.storage import redact

    summary = Summary()
    try:
        flow.run(job, summary=summary)
    except OutputBusyError as busy:
        if not arguments.skip_if_busy:
            raise
        show(arguments, f"Skipped. {redact(str(busy))}", {"skipped": redact(str(busy))})
        return
    except Exception:
        if arguments.json and summary.error:
            show(arguments, summary, summary.as_dict())
        raise
    show(arguments, summary, summary.as_dict(), summary.failure)
