"""The `mmpipe` command. Each subcommand is a module with `add_flags` and `execute`, and its docstring is its help.

A subcommand imports what it needs inside `execute`, so that `--help` is instant.
"""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

from pipeline import __version__
from pipeline.cli import compare, evaluate, export, k8s, peek, plan, prune, report, run, status
from pipeline.errors import MmpipeError
from pipeline.io.terminal import escape_controls


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds as Ctrl-C does."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    signal.signal(signal.SIGTERM, _terminate)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal's encoding may lack a row's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments.execute(arguments)
        return 0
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
        _complain(f"Storage failed ({error}). Once that is fixed, run the same command again to resume.")
        return 1


def _terminate(*_: object) -> None:
    raise _Terminated


def _complain(message: str) -> None:
    from pipeline.io.storage import redact

    print(f"mmpipe: {escape_controls(redact(message))}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mmpipe", description="Batch multimodal inference on Ray: images and prompts in, Parquet out."
    )
    parser.add_argument("--version", action="version", version=f"mmpipe {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (run, plan, peek, compare, status, report, evaluate, export, prune, k8s):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_flags(command)
        command.add_argument("--json", action="store_true", help="print only JSON on standard output")
        command.set_defaults(execute=module.execute)
    return parser
