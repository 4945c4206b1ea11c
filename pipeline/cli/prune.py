"""Remove the stored answers and index tables that no current row uses."""

import argparse

from pipeline.cli.shared import add_output, show


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_output(parser)


def execute(arguments: argparse.Namespace) -> None:
    from pipeline.driver.prune import prune

    pruned = prune(arguments.output)
    text = "Kept {answers_kept:,} answers; removed {answers_removed:,} answers and {tables_removed:,} index tables."
    show(arguments, text.format_map(pruned), pruned)
