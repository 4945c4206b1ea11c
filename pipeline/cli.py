"""The `mmpipe` command. Each subcommand imports what it needs, so that `--help` is instant."""

from __future__ import annotations

import argparse
import io
import json
import os
import signal
import sys
from typing import TYPE_CHECKING

from pipeline import __version__
from pipeline.errors import ConfigError, MmpipeError, OutputBusyError
from pipeline.io.terminal import escape_controls
from pipeline.k8s import command as k8s

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from pipeline.config.job import Job


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds as Ctrl-C does."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    signal.signal(signal.SIGTERM, _terminate)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal's encoding may lack a row's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return arguments.command(arguments)
    except MmpipeError as error:
        _complain(str(error))
        return error.exit_status
    except KeyboardInterrupt as stop:
        _complain("Stopped. Run the same command again to resume.")
        return 128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT)
    except BrokenPipeError:  # as when piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        _complain(f"Storage failed ({error}). Once that is mended, run the same command again to resume.")
        return 1


def _terminate(*_: object) -> None:
    raise _Terminated


def _complain(message: str) -> None:
    print(f"mmpipe: {escape_controls(_redact(message))}", file=sys.stderr)


def _redact(message: object) -> str:
    from pipeline.io.storage import redact

    return redact(str(message))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mmpipe", description="Batch multimodal inference on Ray: images and prompts in, Parquet out."
    )
    parser.add_argument("--version", action="version", version=f"mmpipe {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(command: Callable[[argparse.Namespace], int], takes_job: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            command.__name__.lstrip("_"),
            help=command.__doc__,
            description=command.__doc__,
            allow_abbrev=False,
        )
        sub.set_defaults(command=command)
        if takes_job:
            sub.add_argument("job", nargs="?", metavar="JOB.yaml", help="a job file; the flags override it")
            sub.add_argument("--input", metavar="URI", help="a file, folder or pattern, local or in a bucket")
            sub.add_argument("--output", metavar="URI", help="the Parquet folder to write")
            sub.add_argument("--model", metavar="NAME", help="a hub id, folder or bucket")
            sub.add_argument("--prompt", metavar="TEXT", help="one task, named generated_text")
            sub.add_argument("--limit", metavar="N", type=int, help="take only the first N rows")
            sub.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], help="set any job key")
        else:
            sub.add_argument("output", metavar="OUTPUT", help="a job's output folder")
        sub.add_argument("--json", action="store_true", help="print JSON alone on standard output")
        return sub

    run = add(_run)
    for sub in (run, add(_plan)):
        sub.add_argument("--update", action="store_true", help="redo an output that other settings produced")
        sub.add_argument("--retry-failed", action="store_true", help="try every failed row again")
    run.add_argument("--skip-if-busy", action="store_true", help="exit 0, not 75, if a live run holds the output")
    peek = add(_peek)
    peek.add_argument("--rows", metavar="N", type=_count, default=10, help="how many; 0 for all")
    peek.add_argument("--save-images", metavar="DIR", help="write each normalised image as KEY.png")
    add(_compare).add_argument("--rows", metavar="N", type=_count, default=8, help="how many; 0 for all")
    status = add(_status, takes_job=False)
    status.add_argument("--rows", metavar="N", type=_count, default=10, help="failed rows to list; 0 for all")
    status.add_argument("--answers", metavar="DIR", help="write the rows answered so far there, as Parquet")
    add(_report, takes_job=False)
    export = add(_export, takes_job=False)
    export.add_argument("file", metavar="FILE", help="the JSON Lines file to write")
    export.add_argument("--task", metavar="NAME", help="which task, if the job has several")
    add(_prune, takes_job=False)
    k8s.add_flags(add(_k8s))
    return parser


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def _job(arguments: argparse.Namespace) -> Job:
    from pipeline.config.jobfile import parse_setting
    from pipeline.config.overrides import job_with_overrides

    settings = dict(map(parse_setting, arguments.set))
    settings |= {f"run.{flag}": True for flag in ("update", "retry_failed") if getattr(arguments, flag, False)}
    shorthands = {name: getattr(arguments, name) for name in ("input", "output", "model", "prompt", "limit")}
    return job_with_overrides(arguments.job, set=settings, **shorthands)


def _show(arguments: argparse.Namespace, text: object, record: object, failure: str | None = None) -> int:
    print(json.dumps(record, default=str) if arguments.json else escape_controls(str(text)))
    if failure:
        raise MmpipeError(failure)
    return 0


def _run(arguments: argparse.Namespace) -> int:
    """Answer every row and publish the output. Running it again resumes."""
    job = _job(arguments)
    from pipeline.driver import flow
    from pipeline.driver.summary import Summary

    summary = Summary()
    try:
        flow.run(job, summary=summary)
    except OutputBusyError as busy:
        if not arguments.skip_if_busy:
            raise
        return _show(arguments, f"Skipped. {_redact(busy)}", {"skipped": _redact(busy)})
    except Exception:
        if arguments.json and summary.error:
            _show(arguments, summary, summary.as_dict())
        raise
    return _show(arguments, summary, summary.as_dict(), summary.failure)


def _plan(arguments: argparse.Namespace) -> int:
    """Count what a run would do, without loading weights."""
    job = _job(arguments)
    from pipeline.driver import flow

    plan = flow.plan(job)
    return _show(arguments, plan, plan.as_dict(), plan.failure)


def _peek(arguments: argparse.Namespace) -> int:
    """Show rows as the model will get them. Needs no Ray, model or output."""
    from pipeline.checks.preview import preview_rows

    folder = arguments.save_images
    for row in preview_rows(_job(arguments), arguments.rows, decoded=folder is not None):
        if folder is not None:
            row.save_images(folder)
        _show(arguments, row, row.as_record())
    return 0


def _compare(arguments: argparse.Namespace) -> int:
    """Check the encoder pool's answers against the stock model's, on your own rows."""
    job = _job(arguments)
    if job.model is None:
        raise ConfigError("The job names no model: pass --model or set model.name.")
    from pipeline.checks.compare import compare

    comparison = compare(job, arguments.rows)
    failure = None if comparison.agrees else "The answers differ; encoder.mode: engine runs the stock model."
    return _show(arguments, comparison, comparison.as_record(), failure)


def _status(arguments: argparse.Namespace) -> int:
    """Show an output's progress and its failed rows."""
    from pipeline.report.status import read_status

    status = read_status(arguments.output, arguments.rows, arguments.answers)
    return _show(arguments, status, status.as_dict())


def _report(arguments: argparse.Namespace) -> int:
    """Write _report.html, a page of the output's answers and errors."""
    from pipeline.report import write_report

    page = write_report(arguments.output)
    return _show(arguments, page, {"report": page})


def _export(arguments: argparse.Namespace) -> int:
    """Write the answers to OpenAI batch requests as OpenAI batch output."""
    from pipeline.report import export_batch

    exported = export_batch(arguments.output, arguments.file, arguments.task)
    text = "Wrote {answered:,} answers and {failed:,} errors to {file}; {waiting:,} rows are waiting."
    return _show(arguments, text.format_map(exported), exported)


def _prune(arguments: argparse.Namespace) -> int:
    """Remove the state that no current row uses."""
    from pipeline.driver.prune import prune

    pruned = prune(arguments.output)
    text = "Kept {answers_kept:,} answers; removed {answers_removed:,} answers and {tables_removed:,} index tables."
    return _show(arguments, text.format_map(pruned), pruned)


def _k8s(arguments: argparse.Namespace) -> int:
    """Print KubeRay manifests that run the job, once or on a schedule."""
    k8s.execute(_job(arguments), arguments)
    return 0
