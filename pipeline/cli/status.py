"""Show an output's progress and its failed rows."""

import argparse

from pipeline.cli.shared import add_output, add_rows, show


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_output(parser)
    add_rows(parser, 10, "failed rows to list")
    parser.add_argument("--answers", metavar="DIR", help="write the rows answered so far to this folder, as Parquet")


def execute(arguments: argparse.Namespace) -> None:
    from pipeline.report.status import read_status

    status = read_status(arguments.output, arguments.rows, arguments.answers)
    show(arguments, status, status.as_dict())
