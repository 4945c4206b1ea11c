"""Write an output as OpenAI batch output, JSON Lines, WebDataset tars or Markdown documents."""

import argparse

from pipeline.cli.shared import add_output, show
from pipeline.errors import require


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_output(parser)
    add = parser.add_argument
    add("file", metavar="FILE", help="the file to write, or the folder for webdataset and markdown")
    add("--format", choices=["openai", "jsonl", "webdataset", "markdown"], default="openai", help="what to write")
    add("--where", metavar="CONDITION", help="write only the rows that meet this, such as \"kind == 'Photo'\"")
    add("--task", metavar="NAME", help="the task to export as openai or markdown, if the job has several")


def execute(arguments: argparse.Namespace) -> None:
    from pipeline.report import export_batch
    from pipeline.report.markdown import export_markdown
    from pipeline.report.training import export_jsonl, export_webdataset

    if of_one_task := {"openai": export_batch, "markdown": export_markdown}.get(arguments.format):
        exported = of_one_task(arguments.output, arguments.file, arguments.task, arguments.where)
    else:
        require(arguments.task is None, f"--format {arguments.format} writes every task: leave out --task.")
        of_all = export_jsonl if arguments.format == "jsonl" else export_webdataset
        exported = of_all(arguments.output, arguments.file, arguments.where)
    lines = ["Wrote {answered:,} answers and {failed:,} errors to {file}; {waiting:,} rows are waiting."]
    if "skipped" in exported:
        lines.append("Wrote {skipped:,} more rows that were skipped, and so have no answer.")
    if arguments.where is not None:
        lines.append("Left out {left_out:,} rows that do not meet the condition.")
    if exported.get("undecided"):
        lines.append("Left out {undecided:,} rows for which it cannot be worked out, such as {problem}")
    show(arguments, "\n".join(lines).format_map(exported), exported)
