"""Write the answers to OpenAI batch requests as OpenAI batch output."""

import argparse

from pipeline.cli.shared import add_output, show


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_output(parser)
    parser.add_argument("file", metavar="FILE", help="the JSON Lines file to write")
    parser.add_argument("--task", metavar="NAME", help="the task to export, if the job has several")


def execute(arguments: argparse.Namespace) -> None:
    from pipeline.report import export_batch

    exported = export_batch(arguments.output, arguments.file, arguments.task)
    text = "Wrote {answered:,} answers and {failed:,} errors to {file}; {waiting:,} rows are waiting."
    show(arguments, text.format_map(exported), exported)
