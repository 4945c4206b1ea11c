"""Show an output's progress, its failed rows and its last runs."""

import argparse

from pipeline.cli.shared import add_output, add_rows, show


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_output(parser)
    add_rows(parser, 10, "failed rows to list")
    parser.add_argument("--all-runs", action="store_true", help="list every run, and not only the last ten")
    parser.add_argument("--answers", metavar="DIR", help="write the rows answered so far to this folder, as Parquet")


def execute(arguments: argparse.Namespace) -> None:
    from pipeline.report.status import RUNS_SHOWN, read_status

    status = read_status(arguments.output, arguments.rows, arguments.answers, 0 if arguments.all_runs else RUNS_SHOWN)
    show(arguments, status, status.as_dict())
