"""Write _report.html, a page of the output's answers and errors."""

import argparse

from pipeline.cli.shared import add_output, add_truth, show


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_output(parser)
    add_truth(parser, required=False)


def execute(arguments: argparse.Namespace) -> None:
    from pipeline.report import write_report

    page = write_report(arguments.output, arguments.truth, arguments.task)
    show(arguments, page, {"report": page})
