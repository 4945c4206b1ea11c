"""The figures as one HTML file that loads nothing else."""

import base64
import hashlib
from datetime import UTC, datetime
from importlib import resources

from jinja2 import Environment, StrictUndefined

from pipeline import __version__
from pipeline.errors import ConfigError
from pipeline.io import storage
from pipeline.media.sniff import KINDS
from pipeline.report import sample
from pipeline.report.figures import PICTURES_A_ROW, gather_figures
from pipeline.report.status import Snapshot

NAME = "_report.html"
MAX_BYTES = 4_800_000


def write_report(uri: str) -> str:
    """Write the page into a job's output folder, and return where it is."""
    snapshot = Snapshot(uri)
    page = render(snapshot)
    target = storage.join(snapshot.state.output, NAME)
    try:
        storage.write_bytes(target, page)
    except OSError as error:
        raise ConfigError(f"{storage.redact(target)} cannot be written: {error.strerror or error}.") from None
    return storage.redact(target)


def render(snapshot: Snapshot) -> bytes:
    """The sample gives up rows until the page is small enough."""
    jinja = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.globals.update(kinds=KINDS)
    jinja.filters.update(number="{:,}".format, clip=_clip, share=_share, duration=_duration)
    template = jinja.from_string(_asset("page.html"))
    script, figures = _asset("search.js"), gather_figures(snapshot)
    values = {
        "figures": figures,
        "output": storage.redact(snapshot.state.output),
        "input": snapshot.manifest.source.get("input", {}).get("uri"),
        "model": snapshot.model,
        "shards_indexed": len(snapshot.shards),
        "sample_shards": sample.SHARDS,
        "pictures_a_row": PICTURES_A_ROW,
        "written": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "version": __version__,
        "style": _asset("page.css"),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    rows = figures.sample
    while len(page := template.render(values, sample=rows).encode(errors="replace")) > MAX_BYTES and rows:
        rows = rows[: int(0.95 * len(rows) * MAX_BYTES / len(page))]
    return page


def _asset(name: str) -> str:
    return resources.files("pipeline.report").joinpath(name).read_text("utf-8")


def _clip(text: str, length: int = 300) -> str:
    return text if len(text) <= length else text[:length] + "\N{HORIZONTAL ELLIPSIS}"


def _share(part: float, whole: float) -> str:
    """Says 0% or 100% only when that is exact."""
    if not part or part == whole:
        return "100%" if part else "0%"
    percent = 100 * part / whole
    return "<0.1%" if percent < 0.1 else ">99.9%" if percent > 99.9 else f"{percent:.1f}%"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"
