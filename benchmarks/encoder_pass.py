"""Encoded media to embeddings under Ray, on one GPU: python -m benchmarks.encoder_pass [--cores 16 4] [--tower NAME]

A tower with random weights feeds a stand-in engine. Qwen3.5's runs beside a plain Ray Data job with the stock
processor and tower. A rate is taken from 40% to 90% of the items, when loading is over and the queues are level.
Prints a line of JSON for each side and number of cores.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
import wave
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray

import pipeline
from benchmarks.loopback import keep_to_loopback
from benchmarks.photos import jpegs
from pipeline.config.nodes import NODE_SETTINGS
from pipeline.driver.progress import Stage
from tests.support.checkpoints import write_checkpoint
from tests.support.stand_in import BACKEND

QWEN = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12, "num_position_embeddings": 2304}
INKLING = {"text": {"hidden_size": 6144, "num_hidden_layers": 0}}
# The family, its sizes, the kind of media, and enough items for four cores: several times what the queues hold.
TOWERS: dict[str, tuple[str, dict[str, Any], str, int]] = {
    "qwen3_5-small": ("qwen3_5", {"text": {"hidden_size": 1024}, "vision": QWEN}, "image", 20_000),
    "inkling-image": ("inkling", INKLING, "image", 4000),
    "inkling-audio": ("inkling", INKLING, "audio", 2000),
}
SHARD_ROWS = 500
PEER_SHARDS = 12
SAMPLE_RATE = 16_000
Timeline = list[tuple[float, int]]  # when, and how many more items were done


def clips(count: int) -> Iterator[bytes]:
    """Distinct WAV files of noise, 2 to 30 seconds long."""
    random = np.random.default_rng(0)
    noise = random.integers(-3000, 3000, 30 * SAMPLE_RATE + count, dtype=np.int16)
    for number in range(count):
        file = io.BytesIO()
        with wave.open(file, "wb") as clip:
            clip.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
            clip.writeframes(noise[number : number + random.integers(2 * SAMPLE_RATE, 30 * SAMPLE_RATE)].tobytes())
        yield file.getvalue()


def write_input(folder: Path, kind: str, count: int) -> None:
    folder.mkdir()
    files = jpegs(count) if kind == "image" else clips(count)
    for start in range(0, count, SHARD_ROWS):
        table = pa.table({kind: list(islice(files, SHARD_ROWS))})
        pq.write_table(table, folder / f"{start:07}.parquet", compression="none", use_dictionary=False)


def steady_rate(timeline: Timeline, start: float = 0.4, end: float = 0.9) -> float:
    times, done = np.array(timeline).T
    done = done.cumsum()
    first, last = np.interp([start * done[-1], end * done[-1]], done, times)
    return (end - start) * done[-1] / (last - first)


def tower_alone(model: Path, source: Path, cores: int, gpus: int) -> dict[str, Any]:
    """From uint8 in the host's memory."""
    from pipeline.config.media import MediaConfig
    from pipeline.config.model import ModelConfig
    from pipeline.media import decode, identify
    from pipeline.models import open_family
    from pipeline.models.towers.runner import TowerRunner

    family, config, prepared = open_family(ModelConfig(str(model))), MediaConfig(), []
    for data in pq.read_table(min(source.iterdir()))[0].to_pylist():
        info = identify(data, config, by="bytes")
        prepared.append(family.prepare(decode(data, info.kind, config), info))
    device = "gpu" if gpus else "cpu"
    runner = TowerRunner(family, device, family.resolve_dtype(device))
    timeline: Timeline = []
    futures = deque(runner.submit(item) for item in prepared * (20 if gpus else 1))
    while futures:
        futures.popleft().result()
        timeline.append((time.perf_counter(), 1))
    runner.close()
    return {"items_per_second": steady_rate(timeline)}


def mmpipe(model: Path, source: Path, cores: int, gpus: int) -> dict[str, Any]:
    timeline: Timeline = [(time.perf_counter(), 0)]
    advance = Stage.advance

    def record(stage: Stage, count: int = 1) -> None:
        if stage.name == "infer":
            timeline.append((time.perf_counter(), count))
        advance(stage, count)

    ray.init(num_cpus=cores, include_dashboard=False)
    job = {"engine": {"backend": BACKEND, "args": {"capacity": 256}}, "model": {"name": model}}
    with mock.patch.object(Stage, "advance", record):
        summary = pipeline.run(job, input=source, output=f"{source}-out", prompt="Describe it.")
    if summary.media_encoded != summary.rows:
        raise SystemExit(f"{summary.media_encoded} of {summary.rows} items were encoded.")
    rate = steady_rate(timeline)
    return {
        "items_per_second": rate,
        "with_index_pass": summary.rows / (summary.rows / rate + summary.seconds["index"] + summary.seconds["group"]),
        "by_tenths": [round(steady_rate(timeline, tenth / 10, tenth / 10 + 0.1)) for tenth in range(1, 10)],
        "seconds": summary.seconds,
        "busy_seconds": summary.busy_seconds,
    }


def plain_ray_data(model: Path, source: Path, cores: int, gpus: int) -> dict[str, Any]:
    """On the first shards only, since it is slower and its queues hold fewer images."""
    from benchmarks.plain_ray_data import encode

    ray.init(num_cpus=cores, include_dashboard=False)
    sizes = encode(model, pq.read_table(sorted(source.iterdir())[:PEER_SHARDS]), cores, gpus)
    return {"items_per_second": steady_rate([(time.perf_counter(), size) for size in sizes])}


SIDES = {side.__name__: side for side in (tower_alone, mmpipe, plain_ray_data)}


def main() -> None:
    keep_to_loopback()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tower", choices=TOWERS, default="qwen3_5-small")
    parser.add_argument("--cores", type=int, nargs="+", default=[16, 4])
    parser.add_argument("--items", type=int)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--tiny", action="store_true", help="a tiny tower on the CPU, to try the benchmark itself")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if folder := settings.folder:
        [cores], [side] = settings.cores, settings.sides
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        result = SIDES[side](folder / "model", folder / f"in{cores}", cores, int(not settings.tiny))
        print(json.dumps({"side": side, "tower": settings.tower, "cores": cores} | result))
        return

    family, sizes, kind, items = TOWERS[settings.tower]
    sides = [side for side in settings.sides if side != "plain_ray_data" or family == "qwen3_5"]
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(family, Path(scratch, "model"), **({} if settings.tiny else sizes))
        for cores in settings.cores:
            write_input(Path(scratch, f"in{cores}"), kind, settings.items or round(items * (cores / 4) ** 0.5))
            for side in sides:
                if side == "tower_alone" and cores != settings.cores[0]:
                    continue
                flags = ["--folder", scratch, "--cores", str(cores), "--sides", side]
                command = [sys.executable, "-m", "benchmarks.encoder_pass", *sys.argv[1:], *flags]
                done = subprocess.run(command, capture_output=True, text=True, env=NODE_SETTINGS | os.environ)
                found = [line for line in done.stdout.splitlines() if line.startswith('{"side"')]
                if not found:
                    raise SystemExit(f"{side} failed:\n{done.stderr[-3000:]}")
                print(found[0], flush=True)


if __name__ == "__main__":
    main()
