"""JPEG bytes to embeddings under Ray, on one GPU: python -m benchmarks.encoder_pass [--cores 16 4]

Qwen3.5's small tower with random weights, feeding a stand-in engine, beside a plain Ray Data job with the stock
processor and tower. Rates are over the second half of the images, when loading is over and the queues are level.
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
from collections import deque
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.gpu_job import write_input
from tests.support.checkpoints import write_checkpoint
from tests.support.stand_in import BACKEND

TOWER = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12, "num_position_embeddings": 2304}
Timeline = list[tuple[float, int]]  # when, and how many more images were done


def steady_rate(timeline: Timeline) -> float:
    times, done = np.array(timeline).T
    done = done.cumsum()
    half = np.searchsorted(done, done[-1] / 2)
    return (done[-1] - done[half]) / (times[-1] - times[half])


def tower_alone(folder: Path, cores: int, gpus: int) -> dict[str, Any]:
    """From uint8 in the host's memory."""
    from benchmarks.photos import jpeg
    from pipeline.media import decode
    from pipeline.media.config import MediaConfig
    from pipeline.models import open_family
    from pipeline.models.config import ModelConfig
    from pipeline.models.towers.runner import TowerRunner
    from pipeline.records import MediaInfo

    family = open_family(ModelConfig(str(folder / "model")))
    images = [decode(jpeg(number), "image", MediaConfig()) for number in range(128)]
    prepared = [family.prepare(image, MediaInfo("", "image", *image.shape[1::-1])) for image in images]
    device = "gpu" if gpus else "cpu"
    runner = TowerRunner(family, device, family.resolve_dtype(device))
    timeline: Timeline = []
    futures = deque(runner.submit(item) for item in prepared * (64 if gpus else 1))
    while futures:
        futures.popleft().result()
        timeline.append((time.perf_counter(), 1))
    runner.close()
    return {"images_per_second": steady_rate(timeline)}


def mmpipe(folder: Path, cores: int, gpus: int) -> dict[str, Any]:
    import ray

    import pipeline
    from pipeline.progress import Stage

    timeline: Timeline = []
    advance = Stage.advance

    def record(stage: Stage, count: int = 1) -> None:
        if stage.name == "infer":
            timeline.append((time.perf_counter(), count))
        advance(stage, count)

    ray.init(num_cpus=cores, include_dashboard=False)
    job = {"engine": {"backend": BACKEND, "args": {"capacity": 256}}, "model": {"name": folder / "model"}}
    with mock.patch.object(Stage, "advance", record):
        summary = pipeline.run(job, input=folder / f"in{cores}", output=folder / f"out{cores}", prompt="Describe it.")
    rate = steady_rate(timeline)
    return {
        "images_per_second": rate,
        "with_index_pass": summary.rows / (summary.rows / rate + summary.seconds["index"] + summary.seconds["group"]),
        "seconds": summary.seconds,
        "busy_seconds": summary.busy_seconds,
    }


def plain_ray_data(folder: Path, cores: int, gpus: int) -> dict[str, Any]:
    """Tuned: CPU tasks run the processor and ship 16-bit patches, and two threads keep the GPU actor fed."""
    import pyarrow.parquet as pq
    import ray
    import torch
    from PIL import Image
    from transformers import AutoImageProcessor

    model, device = folder / "model", "cuda" if gpus else "cpu"

    processor = AutoImageProcessor.from_pretrained(model)

    def preprocess(batch: dict[str, Any]) -> dict[str, Any]:
        images = [Image.open(io.BytesIO(data)) for data in batch["image"]]
        inputs = processor(images, return_tensors="pt")
        return {
            "patches": inputs["pixel_values"].bfloat16().view(torch.int16).numpy()[None],
            "grids": inputs["image_grid_thw"].numpy()[None],
        }

    class Tower:
        def __init__(self) -> None:
            from transformers import AutoModelForImageTextToText

            loaded = AutoModelForImageTextToText.from_pretrained(
                model, dtype=torch.bfloat16, attn_implementation="sdpa"
            )
            self.tower = loaded.model.visual.to(device)

        @torch.inference_mode()
        def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
            patches = torch.from_numpy(batch["patches"][0]).view(torch.bfloat16).to(device)
            self.tower(patches, torch.from_numpy(batch["grids"][0]).to(device)).pooler_output.cpu()
            return {"images": [len(batch["grids"][0])]}

    ray.init(num_cpus=cores, include_dashboard=False)
    ray.data.DataContext.get_current().target_max_block_size = 1  # a batch of patches is a block
    pool = ray.data.ActorPoolStrategy(size=1, max_concurrent_calls_per_actor=2, enable_true_multi_threading=True)
    table = pq.read_table(folder / f"in{cores}", columns=["image"])
    batches = [table.take(np.arange(start, min(start + 32, len(table)))) for start in range(0, len(table), 32)]
    dataset = ray.data.from_blocks(batches).map_batches(preprocess, batch_size=None)
    dataset = dataset.map_batches(Tower, batch_size=1, compute=pool, num_gpus=gpus, num_cpus=0)
    timeline = [(time.perf_counter(), row["images"]) for row in dataset.iter_rows()]
    return {"images_per_second": steady_rate(timeline)}


SIDES = {side.__name__: side for side in (tower_alone, mmpipe, plain_ray_data)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=int, nargs="+", default=[16, 4])
    parser.add_argument("--images-per-core", type=int, default=1250)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--tiny", action="store_true", help="a tiny tower on the CPU, to try the benchmark itself")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.folder:
        [cores], [side] = settings.cores, settings.sides
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        result = SIDES[side](settings.folder, cores, int(not settings.tiny))
        print(json.dumps({"side": side, "cores": cores} | result))
        return

    with tempfile.TemporaryDirectory() as scratch:
        sizes = {} if settings.tiny else {"text": {"hidden_size": 1024}, "vision": TOWER}
        write_checkpoint("qwen3_5", Path(scratch, "model"), **sizes)
        for cores in settings.cores:
            write_input(Path(scratch, f"in{cores}"), list(range(cores * settings.images_per_core)))
            for side in settings.sides:
                if side == "tower_alone" and cores != settings.cores[0]:
                    continue
                flags = ["--folder", scratch, "--cores", str(cores), "--sides", side]
                command = [sys.executable, "-m", "benchmarks.encoder_pass", *sys.argv[1:], *flags]
                done = subprocess.run(command, capture_output=True, text=True)
                found = [line for line in done.stdout.splitlines() if line.startswith('{"side"')]
                print(found[0] if found else f"{side} failed:\n{done.stderr[-3000:]}", flush=True)


if __name__ == "__main__":
    main()
