"""The flags and the printing that several commands share."""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING

from pipeline.errors import MmpipeError
from pipeline.io.terminal import escape_controls

if TYPE_CHECKING:
    from pipeline.config.job import Job


def add_job(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("job", nargs="?", metavar="JOB.yaml", help="a job file, which the flags override")
    add("--input", metavar="URI", help="the file, folder or pattern to read, local or in a bucket")
    add("--output", metavar="URI", help="the folder to write Parquet files to")
    add("--model", metavar="NAME", help="a Hugging Face id, a local folder, or a folder in a bucket")
    add("--prompt", metavar="TEXT", help="replace the job's tasks with this prompt, answered in generated_text")
    add("--limit", metavar="N", type=int, help="take only the first N rows")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="set any key of the job; may be repeated")


def add_rerun_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--update", action="store_true", help="redo an output that was made with other settings")
    parser.add_argument("--retry-failed", action="store_true", help="try every failed row again")


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", metavar="OUTPUT", help="a job's output folder")


def add_truth(parser: argparse.ArgumentParser, required: bool) -> None:
    add = parser.add_argument
    add("--truth", metavar="COLUMN", required=required, help="score the answers against this column of right answers")
    add("--task", metavar="NAME", action="append", default=[], help="the task to score; give two to compare them")


def add_rows(parser: argparse.ArgumentParser, default: int, what: str) -> None:
    parser.add_argument("--rows", metavar="N", type=_count, default=default, help=f"how many {what}, or 0 for all")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def job_of(arguments: argparse.Namespace) -> Job:
    from pipeline.config.jobfile import parse_setting
    from pipeline.config.overrides import job_with_overrides

    settings = dict(map(parse_setting, arguments.set))
    settings |= {f"run.{flag}": True for flag in ("update", "retry_failed") if getattr(arguments, flag, False)}
    shorthands = {name: getattr(arguments, name) for name in ("input", "output", "model", "prompt", "limit")}
    return job_with_overrides(arguments.job, set=settings, **shorthands)


def show(arguments: argparse.Namespace, text: object, record: object, failure: str | None = None) -> None:
    print(json.dumps(record, default=str) if arguments.json else escape_controls(str(text)))
    if failure:
        raise MmpipeError(failure)
