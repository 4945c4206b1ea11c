"""A model that stays loaded between calls."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import yaml

from pipeline.config.fields import changed_settings
from pipeline.config.job import Job, OutputConfig
from pipeline.config.jobfile import read_job_file
from pipeline.config.overrides import Location, job_with_overrides
from pipeline.driver import flow
from pipeline.errors import ConfigError
from pipeline.io import storage
from pipeline.notebook.data import reading_staged, stage
from pipeline.notebook.result import Result
from pipeline.runners import dataflow
from pipeline.runners.logs import logs_to
from pipeline.runners.runner import SessionRunner

Tasks = Mapping[str, Mapping[str, Any]]

_CACHE_MIB = 2048
_NO_INPUT = "(none)"


class Session:
    """Takes a job's settings, less its data. The model loads on the first `ask`, and stays until `close`."""

    def __init__(
        self,
        job: Location | Mapping[str, Any] | None = None,
        *,
        model: Location | None = None,
        set: Mapping[str, object] | None = None,
    ) -> None:
        self._source = job if job is None or isinstance(job, Mapping) else read_job_file(os.fspath(job))
        self._model, self._set = model, dict(set or {})
        self._last = self._job(None, None, None)
        self._folder = tempfile.mkdtemp(prefix="mmpipe-session-")
        self._runner = SessionRunner()
        self._finalizer = weakref.finalize(self, _close, self._runner, self._folder, False)

    def ask(
        self, data: Any = None, prompt: str | None = None, *, tasks: Tasks | None = None, limit: int | None = None
    ) -> Result:
        """Answer the rows of `data`, or of the job's input. `prompt` or `tasks` replaces the job's tasks."""
        if not self._finalizer.alive:
            raise ConfigError("The session is closed: make a new one.")
        job = self._job(data, prompt, tasks)
        warm = replace(
            job,
            output=OutputConfig(
                os.path.join(self._folder, "out"), keep_media=bool(job.output and job.output.keep_media)
            ),
            encoder=replace(job.encoder, replicas=1, cache_mib=max(job.encoder.cache_mib, _CACHE_MIB)),
            engine=replace(job.engine, replicas=1, per_gpu=1),
            run=replace(job.run, update=True),
        )
        try:
            warm = _reading(warm, data, os.path.join(self._folder, "in"), limit)
            with dataflow.in_process():
                summary = flow.run(warm, self._runner)
            self._last = job
            return Result(summary, summary.output, stays=False)
        except ConfigError:
            raise  # found before any work, so the model stays
        except BaseException:
            self._runner.unload()
            raise

    def save(self, path: Location, *, input: Location | None = None, output: Location | None = None) -> None:
        """Write the settings and the last call's tasks as a job file."""
        job = job_with_overrides(changed_settings(self._last), input=input, output=output)
        if job.input.uri == _NO_INPUT:
            raise ConfigError("The session's data is in memory: pass the input that the job should read to save().")
        text = yaml.safe_dump(changed_settings(job), sort_keys=False, allow_unicode=True)
        storage.write_bytes(storage.absolute(os.fspath(path)), text.encode())

    def close(self) -> None:
        if self._finalizer.detach():
            with logs_to(None):
                _close(self._runner, self._folder, True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _job(self, data: Any, prompt: str | None, tasks: Tasks | None) -> Job:
        if prompt is not None and tasks is not None:
            raise ConfigError("Pass a prompt or tasks, not both.")
        named = isinstance(section := (self._source or {}).get("input"), Mapping) and "uri" in section
        settings = ({} if named else {"input.uri": _NO_INPUT}) | self._set
        job = job_with_overrides(self._source, model=self._model, set=settings)
        uri = data if isinstance(data, str | os.PathLike) else None
        return job_with_overrides(vars(job), input=uri, prompt=prompt, set={} if tasks is None else {"tasks": tasks})


def ask(
    data: Any,
    prompt: str | None = None,
    *,
    tasks: Tasks | None = None,
    job: Location | Mapping[str, Any] | None = None,
    model: Location | None = None,
    output: Location | None = None,
    limit: int | None = None,
    set: Mapping[str, object] | None = None,
) -> Result:
    """Answer the rows of `data` once. With `output` it is a whole job on Ray Data, which resumes."""
    with Session(job, model=model, set=set) as session:
        if output is None:
            return session.ask(data, prompt, tasks=tasks, limit=limit)
        whole = job_with_overrides(vars(session._job(data, prompt, tasks)), output=output)
    folder = storage.absolute(os.fspath(output))
    return Result(flow.run(_reading(whole, data, storage.join(folder, "_input"), limit)), folder, stays=True)


def _reading(job: Job, data: Any, folder: str, limit: int | None) -> Job:
    """The job, pointed at a copy of data that lies in memory."""
    source = job_with_overrides(vars(job), limit=limit).input
    if data is None and source.uri == _NO_INPUT:
        raise ConfigError("Pass the data to ask about, or set input.uri.")
    job = replace(job, input=source)
    if data is None or isinstance(data, str | os.PathLike):
        return job
    if isinstance(data, Result):  # its pages and frames are pictures by now, and their columns stay as they are
        job = replace(job, input=replace(source, pages=None), media=replace(job.media, video=None))
    stage(data, folder, None if source.filter or source.sample else source.limit)
    return reading_staged(job, folder)


def _close(runner: SessionRunner, folder: str, leave_ray: bool) -> None:
    """A session that is only collected leaves Ray up, as its successor may be using it."""
    if leave_ray:
        runner.close()
    else:
        runner.unload()
    shutil.rmtree(folder, ignore_errors=True)
