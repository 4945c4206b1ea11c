"""The towers' benchmark at tiny size, with the CPU standing in for its GPU. This tries the script, not the kernels."""

import time
from types import SimpleNamespace

import pytest
import torch

from benchmarks import tower_trial, towers
from pipeline.models.towers.runner import TowerRunner
from tests.towers.cases import CPU, TINY

pytestmark = [pytest.mark.slow, pytest.mark.long]


class Event:
    def __init__(self, enable_timing):
        self.time = None

    def record(self):
        self.time = time.perf_counter()

    def elapsed_time(self, later):
        return 1000 * (later.time - self.time)


@pytest.fixture
def on_the_cpu(monkeypatch):
    def runner(family, device, dtype, **options):
        return TowerRunner(family, "cpu", dtype, **options)

    small = {"GPU": CPU, "CASES": TINY, "ITEMS": 4, "MATMUL_SIDE": 256, "SETTLE_SECONDS": 0.01, "RUNNER_SECONDS": 0.1}
    for name, value in (small | {"TowerRunner": runner}).items():
        monkeypatch.setattr(tower_trial, name, value)
    for name in ("synchronize", "reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=1 << 30))
    monkeypatch.setenv("TRITON_CACHE_DIR", "")  # so that it is put back
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen2_5_vl", "inkling-image"])
def test_only_the_checks_that_need_a_gpu_fail(on_the_cpu, name, capsys):
    tower_trial.prepare(name, compiled=False)
    result = tower_trial.measure()
    need_a_gpu = {f"{name}: the memory cap split no batch", f"{name}: the fused kernels did not run"}
    assert set(towers.failures(name, result)) <= need_a_gpu

    result["error"]["ours"] *= 3
    failures = towers.failures(name, result)
    towers.show({"gpu": "CPU", "towers": {name: result}, "failures": failures})
    assert f"{name}: the error of ours is over" in capsys.readouterr().out
