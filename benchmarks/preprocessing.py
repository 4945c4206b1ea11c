"""Each family's preprocessing beside its stock processor, on one core, at the real models' settings.

python -m benchmarks.preprocessing [--json]
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from skimage import data
from transformers import AutoProcessor

from pipeline.config.model import ModelConfig
from pipeline.models import open_family
from pipeline.records import MediaInfo
from tests.support.checkpoints import write_checkpoint

WIDTH, HEIGHT = 1000, 750
REPEATS = 7
# The checkpoint's options and the model's settings that give the real tile sizes and limits.
# Kimi-VL is left out: its stock processor is code in the publisher's repository. Inkling's tower enlarges.
CASES = {
    "smolvlm": ({"vision": {"image_size": 512}}, {"max_tiles": 16}),
    "qwen3_5": ({}, {}),
    "llama4": ({"vision": {"image_size": 336}}, {}),
}


def milliseconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.thread_time()
        work()
        times.append(time.thread_time() - start)
    return statistics.median(times) * 1000


def measure(name: str, folder: Path) -> dict[str, float]:
    options, settings = CASES[name]
    family = open_family(ModelConfig(str(write_checkpoint(name, folder, **options)), **settings))
    photo = Image.fromarray(data.astronaut()).resize((WIDTH, HEIGHT))
    array, info = np.array(photo), MediaInfo("key", "image", WIDTH, HEIGHT)
    processor = AutoProcessor.from_pretrained(folder).image_processor

    def stock() -> torch.Tensor:
        return processor.preprocess([photo], return_tensors="pt", **family.processor_kwargs)["pixel_values"]

    sizes = {"ours_mib": family.prepare(array, info).data.nbytes / 2**20, "stock_mib": stock().nbytes / 2**20}
    ours, theirs = milliseconds(lambda: family.prepare(array, info)), milliseconds(stock)
    return {"ours_ms": ours, "stock_ms": theirs, "speedup": theirs / ours} | sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args().json
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        results = {name: measure(name, Path(folder, name)) for name in CASES}
    if as_json:
        print(json.dumps(results))
        return
    for name, result in results.items():
        print(f"{name:8}", *(f"{key} {value:6.1f} " for key, value in result.items()))


if __name__ == "__main__":
    main()
