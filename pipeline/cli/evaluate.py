"""Score a task's answers against a column of right answers, or set two tasks side by side."""

import argparse

from pipeline.cli.shared import add_output, add_truth, show


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_output(parser)
    add_truth(parser, required=True)


def execute(arguments: argparse.Namespace) -> None:
    from pipeline.report.evaluate import evaluate
    from pipeline.report.status import Snapshot

    snapshot = Snapshot(arguments.output)
    evaluation = evaluate(snapshot, snapshot.settled(snapshot.shards), arguments.truth, arguments.task)
    show(arguments, evaluation, evaluation.as_dict())
