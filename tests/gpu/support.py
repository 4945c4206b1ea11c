"""Jobs small enough that many run on one card, and what their answers are checked against."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.photos import jpeg
from pipeline.checks.agreement import TOLERANCES
from tests.support.checkpoints import write_checkpoint

ON_CPU = bool(os.getenv("MMPIPE_TEST_ON_CPU"))
MARKS = [pytest.mark.gpu, pytest.mark.timeout(480)]  # the first engine on a machine compiles Triton kernels
LIMIT = TOLERANCES["bfloat16"]
CHOICES = ["yes", "no", "cat", "dog", "the", "this", "photo", "image"]  # one token each
KIND = {"kind": {"prompt": "What is this?", "choices": CHOICES}}


def small_job(folder, family, rows, **options):
    """A tiny random checkpoint and distinct photos, with no tasks yet."""
    pq.write_table(pa.table({"number": range(rows), "image": list(map(jpeg, range(rows)))}), folder / "in.parquet")
    args = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 29, "max_num_seqs": 16}
    args |= json.loads(os.getenv("MMPIPE_TEST_ENGINE_ARGS") or "{}")
    share = {} if ON_CPU else {"gpu_memory": 0.05}
    return {
        "input": {"uri": str(folder / "in.parquet")},
        "output": {"uri": str(folder / "out")},
        "model": {"name": str(write_checkpoint(family, folder / "model", **options)), "dtype": "bfloat16"},
        "encoder": {"mode": "pool"} | share,
        "engine": {"backend": "vllm", "replicas": 1, "args": args} | share,
    }


def start(folder, command, job, *flags, module="pipeline"):
    (folder / "job.yaml").write_text(json.dumps(job))
    with (folder / "stdout.log").open("w") as stdout, (folder / "stderr.log").open("w") as stderr:
        arguments = [sys.executable, "-m", module, command, str(folder / "job.yaml"), "--json", *flags]
        return subprocess.Popen(arguments, stdout=stdout, stderr=stderr)


def printed(folder):
    text = (folder / "stdout.log").read_text()
    assert text, (folder / "stderr.log").read_text()
    return json.loads(text)


def actors(name):
    """Those of this test's Ray that have finished loading."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            title = " ".join(process.cmdline())
            if title.startswith("ray::") and name in title and "__init__" not in title:
                found.add(process)
    return found


def on_transformers(folder, job, tasks):
    """The same rows in float32 on the CPU, with neither vLLM nor Ray."""
    from tests.support.local import run_locally

    model = job["model"] | {"dtype": "float32"}
    reference = {"input": job["input"], "output": {"uri": str(folder / "reference")}, "model": model, "tasks": tasks}
    return run_locally(reference | {"engine": {"backend": "transformers"}})[1]


def ratings(rows, task):
    """[rows, choices] log-probabilities."""
    return np.log([[share for _, share in row[f"{task}_info"]["probabilities"]] for row in rows])


def assert_rows_match(ours, reference):
    """Each row is within the limit of its own reference. As a control, most are not within it of a neighbour's."""
    own, other = (
        np.abs(ours - rows).reshape(len(ours), -1).max(1) for rows in (reference, np.roll(reference, 1, axis=0))
    )
    said = f"own: {np.sort(own)[::-1][:12].round(3)}; a neighbour's: {np.median(other):.3f} in the middle"
    print(said)
    assert own.max() < LIMIT < np.median(other), said
