"""What a run leaves for whoever is on call: its record in the history, its log and, if it fails, its summary."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from pipeline import __version__
from pipeline.config.job import Job
from pipeline.driver.progress import Progress
from pipeline.driver.summary import Summary
from pipeline.errors import ConfigError, MmpipeError, OutputBusyError
from pipeline.io import storage
from pipeline.runners.logs import logs_to
from pipeline.stages import output
from pipeline.state.folder import StateFolder
from pipeline.state.lease import live_holder
from pipeline.state.runs import Outcome, RunRecord, read_runs

END_MARKERS = (output.SUCCESS, output.SUMMARY)
_COPIED = ("rows_new", "rows_new_failed", "rows_removed", "requests_generated", "gpu_hours", "cost")
_LOOKED_BACK = 20  # runs, for the one whose log is about to be replaced


class Recorder:
    def __init__(self, job: Job, state: StateFolder, summary: Summary, progress: Progress) -> None:
        self.summary, self._state, self._progress = summary, state, progress
        self._began, self._price = False, job.run.gpu_hour_price
        self.requests_new = 0  # that the new rows make
        summary.run_id, summary.output = uuid.uuid4().hex, storage.redact(state.output)
        self.record = RunRecord(summary.run_id, _now(), storage.redact(job.model.name) if job.model else None)
        progress.note(
            f"Run {summary.run_id} of mmpipe {__version__} begins: input {storage.redact(job.input.uri)}, "
            f"model {self.record.model or 'none'}."
        )

    @contextmanager
    def logging(self) -> Iterator[None]:
        """For as long as the run holds the output."""
        log = storage.join(self._state.output, output.LOG)
        self._began = True
        self._keep_last_log(log)
        self.save()
        with logs_to(log) as write, self._progress.noting_in(write):
            try:
                yield
            except BaseException as error:
                self._progress.note(f"The run ended early: {_reason(error)}")
                raise

    def _keep_last_log(self, log: str) -> None:
        """A scheduler's retry would otherwise replace the log that says what went wrong."""
        with suppress(FileNotFoundError):
            head = storage.read_head(log, 200).decode(errors="replace")
            for run in read_runs(self._state, _LOOKED_BACK):
                if run.id in head and run.outcome != "finished":
                    storage.write_bytes(run.uri(self._state, ".log"), storage.read_bytes(log))

    def save(self) -> None:
        self.summary.find_rates(self.requests_new, self._price)
        for name in _COPIED:
            setattr(self.record, name, getattr(self.summary, name))
        self.record.save(self._state)

    def end(self) -> None:
        """For a run that has come to its last step."""
        summary = self.summary
        outcome: Outcome = "failed" if summary.failure else "stopped" if summary.stopped else "finished"
        for name, reason in summary.shards_failed.items():
            self._progress.note(f"Failed shard {name}: {reason}")
        self._progress.note(str(summary))
        self._progress.note(f"The run {outcome}" + (f": {summary.failure}" if summary.failure else "."))
        self._end(outcome, summary.failure or summary.stopped)

    def _end(self, outcome: Outcome, reason: str | None) -> None:
        self.record.outcome, self.record.reason, self.record.ended = outcome, reason and storage.redact(reason), _now()
        self.save()

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        """If the run fails, however early, replace the last run's summary. Removing it works on a full disk too."""
        state, summary = self._state, self.summary
        try:
            yield
        except BaseException as error:
            if isinstance(error, OutputBusyError) and not self._began:
                raise
            outcome = _outcome(error)
            if outcome == "failed":
                summary.error = _reason(error)
                summary.find_rates(self.requests_new, self._price)
                summary.set_seconds(self._progress.timings())
            with suppress(OSError, ConfigError):
                if storage.list_names(state.root):
                    state.check_format()
                    if outcome == "failed" and not live_holder(state):
                        storage.remove([storage.join(state.output, name) for name in END_MARKERS])
                        storage.write_bytes(storage.join(state.output, output.SUMMARY), encoded(summary))
                    self._end(outcome, _reason(error))
            raise


def encoded(summary: Summary) -> bytes:
    return json.dumps(summary.as_dict(), indent=2).encode() + b"\n"


def _outcome(error: BaseException) -> Outcome:
    if isinstance(error, OutputBusyError) or not isinstance(error, Exception):
        return "interrupted"
    return "refused" if isinstance(error, ConfigError) else "failed"


def _reason(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "It got SIGTERM or Ctrl-C."
    return storage.redact(str(error) if isinstance(error, MmpipeError | OSError) else repr(error))


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
