"""Kills a job at every storage call, in one process, and checks that the next run ends as a clean one does."""

import importlib.metadata
import io
import os
import random
import traceback
from collections import Counter
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass, replace
from functools import cache

import pyarrow.parquet as pq

from pipeline.report.status import read_status
from pipeline.sources import discovery
from pipeline.stages import generate, index, output
from pipeline.state import answers
from pipeline.state.folder import StateFolder
from pipeline.tasks import prompts
from tests.support.disk import restore, snapshot, watched
from tests.support.local import run_locally
from tests.support.nights import nights

_TOTALS = ("rows_failed", "media_refs", "media_unique", "requests", "requests_unique")
_AGAIN = 0.1  # the share of resumed runs that are killed too
_LATE = 0.25  # the share of killed runs that are resumed only on the next night's input


@dataclass
class Point:
    """What a kill leaves. All the calls until the next change leave the same."""

    call: str
    files: dict
    calls: int = 0
    work: frozenset = frozenset()  # that was begun by the last of those calls


@dataclass
class Run:
    job: dict
    start: dict  # the files before it
    points: list
    work: list  # (kind, name) for each shard that it read and each request that it asked
    ending: dict


class Crashes:
    def __init__(self, scratch, model, patch):
        self.folder, self.log, self.model = scratch / "job", scratch / "log", model
        self.out, self.work = self.folder / "out", []
        self.failures = []  # the crash points after which something was wrong
        self.counts, self.done, self.redone, self.most_redone = Counter(), Counter(), Counter(), Counter()
        answer, scan, close = generate.answer, index.scan_shard, generate.Generator.close

        def answering(engine, task, request, media):
            self.work.append(("requests", request.key))
            return answer(engine, task, request, media)

        def scanning(shard, *arguments, **options):
            self.work.append(("shards", shard.name))
            return scan(shard, *arguments, **options)

        def closing(generator):  # its loop would last as long as the process, which here makes thousands
            close(generator)
            generator._loop.call_soon_threadsafe(generator._loop.stop)

        patch.setattr(generate, "answer", answering)
        patch.setattr(index, "scan_shard", scanning)
        patch.setattr(generate.Generator, "close", closing)
        patch.setattr(generate, "_BEAT_SECONDS", 0.01)
        patch.setattr(answers, "_MAX_SETS", 4)  # so that a small job merges answers, and has several bundles
        patch.setattr(discovery, "BUNDLE_FILES", 4)
        patch.setattr(os, "fsync", lambda _: None)
        for module, name in ((prompts, "BoundedTemplate"), (importlib.metadata, "entry_points")):
            patch.setattr(module, name, cache(getattr(module, name)))  # a quarter of such a small run's time

    def history(self, seed, most=None):
        """Resume each of the history's crash points, or a seeded sample of them."""
        self.random = random.Random(seed)
        restore(self.folder, {})
        clean = [self.run(job, watch=True) for job in nights(seed, self.folder, self.model, self.log)]
        self.whole_outputs = [run.ending["rows"] for run in clean]
        totals = {row["total"].split()[0] for rows in self.whole_outputs for row in rows if row["total"]}
        assert "whole" in totals, "No row got its answer from a retry of the task that reads another's."
        cases = [(night, point) for night, run in enumerate(clean) for point in run.points]
        for night, point in self.random.sample(cases, most) if most else cases:
            # A cascade samples all the rows that wait, so it may rightly end otherwise when two nights' rows do.
            late = (
                night + 1 < len(clean) and self.random.random() < _LATE and "cascade" not in str(clean[0].job["tasks"])
            )
            with self.noting(f"Seed {seed}, night {night}: killed at `{point.call}`, resumed on night {night + late}"):
                self.crash(clean[night], point, clean[night + late])

    def crash(self, killed, point, clean):
        resumed = self.resume(point, clean, watch=self.random.random() < _AGAIN)
        self.counts.update(
            {"crash points": 1, "storage calls": point.calls, "resumed a night late": clean is not killed}
        )
        if clean is killed:
            self.count_redone(killed, point, resumed)
        if resumed.points:
            second = self.random.choice(resumed.points)
            with self.noting(f"Killed at `{point.call}`, and the resumed run at `{second.call}`"):
                self.resume(second, clean, watch=False)
            self.counts["killed again while resuming"] += 1

    def resume(self, point, clean, watch):
        """Run the clean run's job on its input, and on the output that the kill left."""
        written = (f"{self.out}/", f"{self.folder}/shared/")
        left = {path: file for path, file in point.files.items() if path.startswith(written)}
        restore(self.folder, left | {path: file for path, file in clean.start.items() if not path.startswith(written)})
        self.check_what_readers_see()
        store = answers.AnswerStore(StateFolder(str(self.out), clean.job["output"]["state"]).answers)
        stored = {key for file in store.files() for key in store.read(file)["key"].to_pylist()}
        resumed = self.run(clean.job, watch)
        for name, value in clean.ending.items():
            assert resumed.ending[name] == value, f"{name} is {resumed.ending[name]}, and not {value}."
        assert stored.isdisjoint(name for _, name in resumed.work), "A stored answer was generated again."
        assert len(set(resumed.work)) == len(resumed.work), "One run did the same work twice."
        return resumed

    def run(self, job, watch):
        start, points, self.work = snapshot(self.folder), [], []

        def on_point(files, call):
            files = {path: file for path, file in files.items() if not path.endswith(".log")}  # no run reads a log
            if not points or points[-1].files != files:
                points.append(Point(call, files))
            points[-1] = replace(points[-1], calls=points[-1].calls + 1, work=frozenset(self.work))

        with watched(self.folder, on_point) if watch else nullcontext(), redirect_stderr(io.StringIO()):
            summary, rows = run_locally(job)
        assert (self.out / output.SUCCESS).exists(), summary.failure
        ending = {name: getattr(summary, name) for name in _TOTALS}
        ending |= {"rows": rows, "state": read_status(str(self.out), 0).state}
        return Run(job, start, points, self.work, ending)

    def check_what_readers_see(self):
        rows = [row for path in self.out.glob("[!_]*") for row in pq.read_table(path).to_pylist()]
        assert len({row["row_id"] for row in rows}) == len(rows), "A row shows twice."
        if (self.out / output.SUCCESS).exists():
            rows.sort(key=lambda row: (row["source"], row["source_row"]))
            assert rows in self.whole_outputs, "_SUCCESS stands beside a part of the output."

    def count_redone(self, killed, point, resumed):
        now = snapshot(self.folder)
        files = {path: file for path, file in point.files.items() - killed.start.items() if path.endswith(".parquet")}
        self.done.update(kind for kind, _ in point.work)
        self.done["output files"] += len(files)
        again = Counter(kind for kind, _ in point.work.intersection(resumed.work))
        again["output files"] = sum(path in now and now[path].time != file.time for path, file in files.items())
        self.redone += again
        self.most_redone |= again

    @contextmanager
    def noting(self, case):
        """One failure does not hide the others of a long run."""
        try:
            yield
        except Exception:
            self.failures.append(case)
            print(case, traceback.format_exc(), sep="\n", flush=True)

    def __str__(self):
        lines = [", ".join(f"{name}: {count}" for name, count in self.counts.items())]
        for kind, count in self.done.items():
            lines.append(
                f"{kind}: {self.redone[kind]} of {count} redone, at most {self.most_redone[kind]} for one kill"
            )
        return "\n".join(lines)
