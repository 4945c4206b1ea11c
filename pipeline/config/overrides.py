"""A job with the command line's shorthands applied."""

import os
from collections.abc import Mapping
from typing import Any

from pipeline.config.job import DEFAULT_TASK, Job
from pipeline.config.jobfile import load_job

Location = str | os.PathLike[str]


def job_with_overrides(
    job: Location | Mapping[str, Any] | None,
    *,
    input: Location | None = None,
    output: Location | None = None,
    model: Location | None = None,
    prompt: str | None = None,
    limit: int | None = None,
    set: Mapping[str, object] | None = None,
) -> Job:
    shorthands = {
        "input.uri": input,
        "output.uri": output,
        "model.name": model,
        "input.limit": limit,
        "tasks": None if prompt is None else {DEFAULT_TASK: {"prompt": prompt}},
    }
    given = {path: value for path, value in shorthands.items() if value is not None}
    return load_job(job, given | dict(set or {}))
