"""The HTML templates beside this file, and their filters."""

from importlib import resources

from jinja2 import Environment, StrictUndefined, Template

from pipeline.media.sniff import KINDS


def load_template(name: str) -> Template:
    jinja = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.globals.update(kinds=KINDS)
    jinja.filters.update(number="{:,}".format, amount=_amount, clip=_clip, share=_share, duration=_duration)
    return jinja.from_string(read_asset(name))


def read_asset(name: str) -> str:
    return resources.files("pipeline.report").joinpath(name).read_text("utf-8")


def _amount(value: float) -> str:
    return f"{value:,.2f}" if value >= 0.1 else f"{value:.2g}"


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
