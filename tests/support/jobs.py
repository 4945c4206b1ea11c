"""Small inputs and jobs for tests of the whole flow."""

import io
import json
import signal
import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.support.stand_in import BACKEND, fingerprint


def pixels(number):
    """A picture of its own for each number."""
    rng = np.random.default_rng(number)
    return rng.integers(0, 256, (4, 4, 3), np.uint8).repeat(6 + number % 3, 0).repeat(8, 1)


def picture(number, format="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels(number)).save(file, format, **({"lossless": True} if format == "WEBP" else {}))
    return file.getvalue()


def write_shard(path, numbers, **columns):
    """One row for each number, with that picture."""
    path.parent.mkdir(parents=True, exist_ok=True)
    images = pa.array([picture(number) for number in numbers], pa.binary())
    pq.write_table(pa.table({"number": pa.array(numbers, pa.int64()), "image": images, **columns}), path)


def stand_in_job(folder, model, **sections):
    return {
        "input": {"uri": str(folder / "in")},
        "output": {"uri": str(folder / "out")},
        "model": {"name": str(model)},
        "engine": {"backend": BACKEND, "args": {"log": str(folder / "seen")}},
        "tasks": {"caption": {"prompt": "Describe it."}},
    } | sections


def read_output(folder):
    return sorted(pq.read_table(folder).to_pylist(), key=lambda row: (row["source"], row["source_row"]))


class Oracle:
    """What the stand-in must answer for a picture, from the tower alone."""

    def __init__(self, model):
        import torch

        from pipeline.config.model import ModelConfig
        from pipeline.models import open_family

        self.family = open_family(ModelConfig(str(model)))
        self.tower = self.family.load_tower(torch.device("cpu"), torch.float32)

    def expected(self, number):
        from pipeline.records import MediaInfo

        image = pixels(number)
        prepared = self.family.prepare(image, MediaInfo("", "image", image.shape[1], image.shape[0]))
        return fingerprint(self.tower.embed([prepared])[0])

    def matches(self, answer, *numbers):
        return json.loads(answer)["media"] == [pytest.approx(self.expected(number), abs=1e-3) for number in numbers]


def start_command(*arguments, **options):
    command = [sys.executable, "-m", "pipeline", *map(str, arguments)]
    # A test run in the background would hand down its deafness to Ctrl-C.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def run_command(*arguments, **options):
    process = start_command(*arguments, **options)
    try:
        stdout, stderr = process.communicate(timeout=600)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def save_job(folder, job):
    path = folder / "job.yaml"
    path.write_text(json.dumps(job))
    return path


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return found
