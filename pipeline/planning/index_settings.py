"""The settings that name a stored index."""

from collections.abc import Sequence
from typing import Any

from pipeline.config.job import Job, changed_settings

# Stored indexes are named by these settings, so a name added here would have every user's data indexed again.
_INPUT_KEYS = (
    *("format", "media", "id", "sample", "seed", "filter", "encoding", "base"),
    *("allow_paths", "allow_hosts", "max_line_bytes", "max_depth"),
)
_MEDIA_KEYS = ("background", "max_pixels", "max_bytes", "max_per_row", "max_seconds")
# Later settings count only when they are not at their defaults.
_INPUT_KEYS_WHEN_SET = ("rows", "media_optional")


def scan_settings(job: Job) -> dict[str, Any]:
    """The settings that change a scan's result, as JSON values."""
    return {
        "input": _scanned_with(job.input, _INPUT_KEYS, _INPUT_KEYS_WHEN_SET),
        "media": _scanned_with(job.media, _MEDIA_KEYS, ()) | {"background": list(job.media.background_rgb)},
        "dedupe": job.dedupe.by,
        "looks": bool(job.dedupe.near),
        "keep_media": bool(job.output and job.output.keep_media),
    }


def _scanned_with(section: object, always: Sequence[str], when_set: Sequence[str]) -> dict[str, Any]:
    names = [*always, *(name for name in when_set if name in changed_settings(section))]
    values = {name: getattr(section, name) for name in names}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
