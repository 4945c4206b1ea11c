"""What mmpipe adds around a model: python -m benchmarks.overheads [--json]

Times `--help` and a ten-row job with a tiny tower, and watches whether an engine ever runs short of requests while
a job goes through many shards.
"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import pipeline
from benchmarks import scale
from benchmarks.loopback import keep_to_loopback
from pipeline.records import Completion, Prompt, Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.stand_in import StandIn

BATCH = 256  # vLLM's on a GPU, where mmpipe lets half as many again wait
SHARDS, SHARD_ROWS = 60, 100


class Watched(StandIn):
    """Takes two seconds for a typical request and eight for the longest, and logs when."""

    async def generate(self, prompt: Prompt, sampling: Sampling) -> Completion:
        began = time.monotonic()
        await asyncio.sleep(min(random.expovariate(1 / 2), 8))
        self.log.write(f"{began} {time.monotonic()}\n")
        return Completion("", (0,), "stop", len(prompt.token_ids))


def help_seconds() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "pipeline", "--help"], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def watch_engine(model: Path, folder: Path) -> dict[str, float]:
    """From when its batch first fills until the last request arrives."""
    scale.write_input(folder / "in", SHARDS * SHARD_ROWS, hot=False, shard_rows=SHARD_ROWS)
    arguments = {"capacity": BATCH * 3 // 2, "log": str(folder / "log")}
    job = {"model": {"name": model}, "engine": {"backend": "benchmarks.overheads:Watched", "args": arguments}}
    pipeline.run(job, input=folder / "in", output=folder / "out", prompt="Describe it.")
    [log] = (folder / "log").iterdir()
    begins, ends = np.sort(np.loadtxt(log), axis=0).T
    moments = np.arange(begins[BATCH], begins[-1], 0.001)
    held = np.searchsorted(begins, moments) - np.searchsorted(ends, moments)
    return {
        "engine_requests_per_second": len(begins) / (ends[-1] - begins[0]),
        "engine_idle_share": np.mean(held == 0),
        "engine_batch_fill": np.minimum(held, BATCH).mean() / BATCH,
    }


def main() -> None:
    keep_to_loopback()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    settings = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = write_checkpoint("smolvlm", Path(scratch, "model"), cheap=True, dtype="float32")
        middle = sorted((scale.measure(model, 10, hot=False) for _ in range(3)), key=lambda run: run["seconds"])[1]
        result = {
            "help_seconds": statistics.median(help_seconds() for _ in range(5)),
            "ten_rows_seconds": middle["seconds"],
            **{f"ten_rows_{stage}": seconds for stage, seconds in middle["stage_seconds"].items() if stage != "total"},
            **watch_engine(model, Path(scratch)),
        }
    print(
        json.dumps(result) if settings.json else "\n".join(f"{name:30}{value:8.3f}" for name, value in result.items())
    )


if __name__ == "__main__":
    main()
