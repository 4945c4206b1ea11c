"""Show rows as the model will get them. Needs no Ray, model or output."""

import argparse

from pipeline.cli.shared import add_job, add_rows, job_of, show


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_job(parser)
    add_rows(parser, 10, "rows to show")
    parser.add_argument("--save-images", metavar="DIR", help="write each decoded image to this folder, as KEY.png")


def execute(arguments: argparse.Namespace) -> None:
    from pipeline.checks.preview import preview_rows

    folder = arguments.save_images
    for row in preview_rows(job_of(arguments), arguments.rows, decoded=folder is not None):
        if folder is not None:
            row.save_images(folder)
        show(arguments, row, row.as_record())
