"""The rows that get their result in this run, and the alarm when too many of them fail.

A failure is new once. Rows that are known to be bad neither hide tonight's failures nor fail tonight's run.
"""

import json
from collections.abc import Sequence
from contextlib import suppress

import pyarrow.compute as pc

from pipeline.driver.planner import Planner
from pipeline.driver.recorder import Recorder
from pipeline.driver.tally import ERROR_SAMPLE, too_many_failed
from pipeline.errors import MmpipeError
from pipeline.io import storage, tables
from pipeline.stages.news import FAILURE_COLUMNS, NAMED_FAILURES, Failure, News, first_failures
from pipeline.state.manifest import Entry

_ONCE = "These failures are now known, so the next run goes on and leaves them as error rows."


class NewRows:
    def __init__(self, planner: Planner, recorder: Recorder) -> None:
        self._state, self._progress = planner.state, planner.progress
        self._recorder, self._summary, self._named = recorder, recorder.summary, recorder.record.failed_row_ids
        self._limit = planner.resolved.job.run.max_error_rate
        self._uri = planner.state.path("reported.json")
        self._reported: dict[str, int] = {}  # by shard, the failures that stopped a run before they were published
        with suppress(FileNotFoundError, ValueError):
            self._reported = json.loads(storage.read_bytes(self._uri))

    def check_read(self, wave: Sequence[Entry]) -> None:
        """Stop before any GPU is spent on a wave in which too many rows could not even be read."""
        rows, failures = 0, {}
        for entry in wave:
            if entry.indexed:
                known = self._reported.get(entry.shard.name, 0)
                known += entry.published.rows_failed if entry.published else 0
                rows += max(0, entry.indexed.rows - known)
                failures[entry.shard.name] = max(0, entry.indexed.rows_failed - known)
        failed = sum(failures.values())
        if rows < ERROR_SAMPLE or not (alarm := too_many_failed(failed, rows, "new rows", self._limit)):
            return
        for entry in wave:
            if entry.indexed and (count := failures[entry.shard.name]):
                self._reported[entry.shard.name] = self._reported.get(entry.shard.name, 0) + count
                self._count(News(count, count, self._unread(entry.indexed.scan_id)))
        self._save()
        raise MmpipeError(f"{alarm} {_ONCE}")

    def add(self, entry: Entry, news: News) -> None:
        """Count a file that has been published."""
        assert entry.indexed
        shard = entry.shard.name
        self._recorder.requests_new += entry.indexed.requests * news.rows // entry.indexed.rows
        known = min(news.failed, self._reported.get(shard, 0))
        self._count(News(news.rows - known, news.failed - known, news.failures if news.failed > known else []))
        if self._reported.pop(shard, None):
            self._save()

    def judge(self) -> None:
        """Fail a run that has published too many new failures, however few its rows."""
        summary = self._summary
        if alarm := too_many_failed(summary.rows_new_failed, summary.rows_new, "new rows", self._limit):
            summary.error = f"{alarm} {_ONCE}"

    def _unread(self, scan_id: str) -> list[Failure]:
        if len(self._named) >= NAMED_FAILURES:
            return []
        rows = tables.read_table(self._state.index_file(scan_id), FAILURE_COLUMNS)
        return first_failures(rows.filter(pc.is_valid(rows["error"])))

    def _count(self, news: News) -> None:
        self._summary.rows_new += news.rows
        self._summary.rows_new_failed += news.failed
        for row in news.failures[: NAMED_FAILURES - len(self._named)]:
            self._named.append(row["row_id"])
            error = row["error"]
            self._progress.note(f"Failed {row['source']} row {row['source_row']}, {error['code']}: {error['message']}")
            if len(self._named) == NAMED_FAILURES:
                self._progress.note("Further failed rows are not logged; `mmpipe status --rows 0` lists them all.")

    def _save(self) -> None:
        storage.write_bytes(self._uri, json.dumps(self._reported).encode())
