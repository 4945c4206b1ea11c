"""mmpipe: batch multimodal inference on Ray.

`run`, `plan` and `peek` take a job (a YAML file's path, or a mapping of the same shape) and the command
line's overrides. `ask` and `Session` take data in memory too, and return a `Result`.
`apply` answers a Ray Dataset between the caller's own steps.
Importing this package loads neither Ray nor torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from pipeline.errors import ConfigError, MmpipeError, OutputBusyError

if TYPE_CHECKING:
    import os
    from collections.abc import Mapping

    import ray.data

    from pipeline.config.job import Job
    from pipeline.driver.summary import Plan, Summary
    from pipeline.notebook.result import Result
    from pipeline.notebook.session import Session, ask

    JobSource = str | os.PathLike[str] | Mapping[str, Any] | None

__version__ = "0.3.0"
__all__ = ["ConfigError", "MmpipeError", "OutputBusyError", "Result", "Session", "apply", "ask", "peek", "plan", "run"]

_LAZY = {"Result": "result", "Session": "session", "ask": "session"}


class _Overrides(TypedDict, total=False):
    input: str | os.PathLike[str] | None
    output: str | os.PathLike[str] | None
    model: str | os.PathLike[str] | None
    prompt: str | None
    limit: int | None
    set: Mapping[str, object] | None


def run(job: JobSource = None, **overrides: Unpack[_Overrides]) -> Summary:
    """Answer every row and publish the output. Bad rows and shards are reported in the summary, not raised."""
    loaded = _load(job, **overrides)
    from pipeline.driver import flow

    return flow.run(loaded)


def plan(job: JobSource = None, **overrides: Unpack[_Overrides]) -> Plan:
    """Count what a run would do, without loading weights."""
    loaded = _load(job, **overrides)
    from pipeline.driver import flow

    return flow.plan(loaded)


def peek(job: JobSource = None, rows: int = 10, **overrides: Unpack[_Overrides]) -> list[dict[str, Any]]:
    """The first rows as the model will get them, or all of them for 0."""
    from pipeline.checks.preview import preview_rows

    return [row.as_record() for row in preview_rows(_load(job, **overrides), rows, decoded=False)]


def apply(
    dataset: ray.data.Dataset,
    job: JobSource = None,
    *,
    output: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | None = None,
    prompt: str | None = None,
    set: Mapping[str, object] | None = None,
) -> ray.data.Dataset:
    """Run the job on the dataset's rows now, and return them with the answer columns. No row passes the driver."""
    loaded = _load(job, input="(the dataset)", output=output, model=model, prompt=prompt, set=set)
    from pipeline.notebook import applying

    return applying.apply(dataset, loaded)


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"pipeline.notebook.{_LAZY[name]}"), name)


def _load(job: JobSource, **overrides: Unpack[_Overrides]) -> Job:
    from pipeline.config.overrides import job_with_overrides

    return job_with_overrides(job, **overrides)
