"""What a long history costs a night: python -m benchmarks.history [--shards 1000 100000] [--nights 3] [--in-process]

Each night adds 10,000 pictures in 100 shards to an output whose earlier shards hold 100 answers each. The engine is
a stand-in and the tower is tiny, so mmpipe's own work is all that is timed. The history is made up: its manifest,
answers and census are real, while its input, index and output files are blank, so a night that read one would fail.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa

from benchmarks.loopback import keep_to_loopback
from benchmarks.scale import write_input
from pipeline.config.job import Job
from pipeline.config.jobfile import load_job
from pipeline.driver import flow
from pipeline.io import storage
from pipeline.io.keys import hash_values
from pipeline.planning.resolved import ResolvedJob
from pipeline.runners import dataflow
from pipeline.runners.runner import Runner
from pipeline.stages import output
from pipeline.state import distinct
from pipeline.state.answers import AnswerStore, new_set_id
from pipeline.state.manifest import Entry, open_output
from tests.support.checkpoints import write_checkpoint
from tests.support.local import LocalRunner
from tests.support.stand_in import BACKEND

SHARD_ROWS = 100
NIGHT_ROWS = 10_000
SETS = (0.8, 0.15, 0.04, 0.01)  # shares of the answers, much as compaction leaves them
LISTINGS = ((flow, "discover"), (output, "list_files"), (storage, "list_names"))


def job_in(folder: Path) -> Job:
    job = {
        "input": {"uri": str(folder / "in")},
        "output": {"uri": str(folder / "out")},
        "model": {"name": str(folder.parent / "model")},
        "engine": {"backend": BACKEND, "args": {"capacity": 1024}},
        "tasks": {"caption": {"prompt": "Describe it."}},
    }
    return load_job(job, {})


def add_rows(folder: Path, rows: int) -> None:
    first = SHARD_ROWS * len(os.listdir(folder / "in"))
    write_input(folder / "in", rows, hot=False, shard_rows=SHARD_ROWS, first=first)


def blank(path: str | Path, size: int) -> None:
    with open(path, "wb") as file:
        file.truncate(size)


def write_history(folder: Path, shards: int) -> None:
    """One real shard, and copies of its records."""
    (folder / "in").mkdir(parents=True)
    add_rows(folder, SHARD_ROWS)
    job, random = job_in(folder), np.random.default_rng(0)
    with dataflow.in_process():
        flow.run(job, LocalRunner())
    resolved, (state, manifest) = ResolvedJob.resolve(job), open_output(str(folder / "out"))
    [real] = manifest.entries.values()
    assert real.indexed and real.published
    columns = output.unified_columns([real])
    for number in range(1, shards):
        path = folder / "in" / f"{number * SHARD_ROWS:09}.parquet"
        blank(path, real.shard.size)
        shard = replace(real.shard, name=path.name, uri=str(path), version=storage.describe(str(path)).version)
        scan = resolved.scan_id(shard)
        indexed = replace(real.indexed, scan_id=scan, requests_id=resolved.requests_id(scan), digest=hash_values(scan))
        entry = manifest.entries[shard.name] = Entry(shard, indexed)
        layout = output.layouts([entry], columns)[shard.name]
        entry.published = replace(real.published, layout=layout, digest=hash_values(layout), scan_id=scan)
        blank(folder / "out" / output.part_name(shard.name), real.published.size or 0)
        for name in indexed.table_ids:
            blank(state.index_file(name), 0)
    manifest.save(state)

    def prefixes(*_: object) -> np.ndarray:
        return random.integers(1 << 60, size=(2, SHARD_ROWS))

    with patch.object(distinct, "_prefixes", prefixes):
        counted = distinct.to_count([entry.indexed for entry in manifest.entries.values() if entry.indexed])
        distinct.count_distinct(state, counted)

    store = AnswerStore(state.answers)
    sample = store.read(store.files()[0])
    for share in SETS:
        rows, set_id = round(share * (shards - 1) * SHARD_ROWS), new_set_id()
        bits = (dataflow.partitions_for(rows, job.run.partition_rows) - 1).bit_length()
        for prefix in range(1 << bits):
            keys = random.integers(256, size=(rows >> bits, 16), dtype=np.uint8)
            keys[:, 0] = (prefix << (8 - bits)) | (keys[:, 0] >> bits)
            digits = pa.array(np.frombuffer(keys.tobytes().hex().encode(), "S32")).cast(pa.string())
            answers = sample.take(random.integers(len(sample), size=len(keys))).set_column(0, "key", digits)
            store.add(answers, set_id, bits, prefix)


def night(folder: Path, in_process: bool) -> dict[str, float]:
    """In a process of its own, so that no night finds another's caches."""
    add_rows(folder, NIGHT_ROWS)
    listing: Counter[str] = Counter()

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            wall, cpu = time.perf_counter(), time.thread_time()
            try:
                return function(*arguments)
            finally:
                listing.update(wall=time.perf_counter() - wall, cpu=time.thread_time() - cpu)

        return call

    with ExitStack() as stack:
        for module, name in LISTINGS:
            stack.enter_context(patch.object(module, name, timed(getattr(module, name))))
        if in_process:
            stack.enter_context(dataflow.in_process())
        wall, cpu = time.perf_counter(), time.process_time()
        summary = flow.run(job_in(folder), LocalRunner() if in_process else Runner())
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    if summary.failure or not summary.rows_new == summary.requests_generated == NIGHT_ROWS:
        raise SystemExit(f"The night went wrong: {summary}")
    return {
        "seconds": wall - listing["wall"],
        "driver_cpu_seconds": cpu - listing["cpu"],
        "listing_seconds": listing["wall"],
        "listing_cpu_seconds": listing["cpu"],
    }


def main() -> None:
    keep_to_loopback()
    os.environ["RAY_ADDRESS"] = "local"  # each night starts a Ray of its own
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, nargs="+", default=[1000, 100_000])
    parser.add_argument("--nights", type=int, default=3)
    parser.add_argument("--in-process", action="store_true", help="without Ray, so the driver's CPU time is all of it")
    parser.add_argument("--folder", type=Path, help="keep the histories here, and use those that it has")
    parser.add_argument("--night", type=Path, help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.night:
        print(json.dumps(night(settings.night, settings.in_process)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        root = (settings.folder or Path(scratch)).absolute()
        if not (root / "model").exists():
            write_checkpoint("smolvlm", root / "model", cheap=True, dtype="float32")
        nights: dict[int, list[dict[str, float]]] = {shards: [] for shards in settings.shards}
        for shards in nights:
            if not (root / str(shards)).exists():
                write_history(root / str(shards), shards)
        for shards in settings.shards * settings.nights:  # in turn, so that a busy spell hits all sizes
            command = [sys.executable, "-m", __spec__.name, "--night", root / str(shards)]
            nights[shards].append(json.loads(subprocess.check_output(command + ["--in-process"] * settings.in_process)))
    first = nights[settings.shards[0]]
    for shards, results in nights.items():
        for name in first[0] if first else ():
            value, base = (statistics.median(result[name] for result in each) for each in (results, first))
            every = " ".join(f"{result[name]:.1f}" for result in results)
            size = f"{shards:>9,} shards, {shards * SHARD_ROWS:>11,} answers"
            print(f"{size}: {name} {value:.1f} ({value / base:.2f}x), the median of {every}")


if __name__ == "__main__":
    main()
