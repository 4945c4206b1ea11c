"""The figures as one HTML file that loads nothing else."""

import base64
import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime

from pipeline import __version__
from pipeline.errors import ConfigError, require
from pipeline.io import storage
from pipeline.report import sample
from pipeline.report.evaluation import Evaluation
from pipeline.report.figures import PICTURES_A_ROW, gather_figures
from pipeline.report.status import Snapshot
from pipeline.report.templates import load_template, read_asset
from pipeline.report.thumbnails import media_indexes

NAME = "_report.html"
MAX_BYTES = 4_800_000


def write_report(uri: str, truth: str | None = None, tasks: Sequence[str] = ()) -> str:
    """Write the page into a job's output folder, and return where it is. `truth` adds an evaluation."""
    require(truth is not None or not tasks, "--task chooses what to evaluate, so it needs --truth.")
    snapshot, evaluation = Snapshot(uri), None
    if truth is not None:
        from pipeline.report.evaluate import evaluate

        evaluation = evaluate(snapshot, snapshot.settled(snapshot.shards), truth, tasks)
        evaluation = evaluation.with_pictures(snapshot, media_indexes(snapshot))
    page = render(snapshot, evaluation)
    target = storage.join(snapshot.state.output, NAME)
    try:
        storage.write_bytes(target, page)
    except OSError as error:
        raise ConfigError(f"{storage.redact(target)} cannot be written: {error.strerror or error}.") from None
    return storage.redact(target)


def render(snapshot: Snapshot, evaluation: Evaluation | None = None) -> bytes:
    """The sample gives up rows until the page is small enough."""
    template, script, figures = load_template("page.html"), read_asset("search.js"), gather_figures(snapshot)
    values = {
        "figures": figures,
        "evaluation": evaluation and evaluation._repr_html_(),
        "output": storage.redact(snapshot.state.output),
        "input": snapshot.manifest.source.get("input", {}).get("uri"),
        "model": snapshot.model,
        "shards_indexed": len(snapshot.shards),
        "sample_shards": sample.SHARDS,
        "pictures_a_row": PICTURES_A_ROW,
        "written": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "version": __version__,
        "style": read_asset("page.css"),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    rows = figures.sample
    while len(page := template.render(values, sample=rows).encode(errors="replace")) > MAX_BYTES and rows:
        rows = rows[: int(0.95 * len(rows) * MAX_BYTES / len(page))]
    return page
