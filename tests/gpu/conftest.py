"""Tests of official vLLM on a GPU: `make test-gpu`. They share one card, so run them side by side with `-n`.

MMPIPE_TEST_ENGINE_ARGS holds, as JSON, any further `engine.args` that the machine needs.
MMPIPE_TEST_ON_CPU=1 rehearses them on vLLM's CPU build.
"""

import os
import secrets
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.gpu.support import ON_CPU

TAIL = 30_000  # characters of each log that a failure prints
TOKEN = secrets.token_hex()  # or Rays that start side by side would each write one to the home folder


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU and official vLLM; only `make test-gpu` runs it")


def pytest_runtest_setup(item):
    import torch

    if not (ON_CPU or torch.cuda.device_count()):
        (pytest.fail if item.config.option.markexpr == "gpu" else pytest.skip)("This machine has no GPU.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and (folder := getattr(item, "funcargs", {}).get("folder")):
        for path in [*folder.glob("*.log"), *folder.rglob("_run.log"), *folder.glob("ray/*latest/logs/worker*.err")]:
            text = path.read_text(errors="replace")
            if text and (path.suffix == ".log" or "Traceback" in text):
                report.sections.append((f"stderr in {path.name}", text[-TAIL:]))  # other titles are not shown
    return report


@pytest.fixture
def folder(monkeypatch):
    """Holds every file and log of a test. Sockets go here too, for which `tmp_path` is too long."""
    path = Path(tempfile.mkdtemp(prefix="gpu", dir="/tmp"))
    monkeypatch.setenv("TMPDIR", str(path))
    monkeypatch.setattr(tempfile, "tempdir", str(path))
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    before = set(psutil.Process().children(recursive=True))
    yield path
    for process in set(psutil.Process().children(recursive=True)) - before:
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture
def private_ray(folder, monkeypatch):
    """A Ray that has the card to itself, as far as it knows. Commands join it."""
    import ray

    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
    context = ray.init(
        address="local",
        num_cpus=min(3, os.cpu_count()),
        num_gpus=0 if ON_CPU else 1,
        object_store_memory=1 << 29,
        include_dashboard=False,
        _temp_dir=str(folder / "ray"),
    )
    monkeypatch.setenv("RAY_ADDRESS", context.address_info["gcs_address"])
    yield
    ray.shutdown()
