from types import SimpleNamespace

import pytest

from pipeline.planning.placement import Cluster, Placement, Pool
from pipeline.runners.pacing import PACES, engine_calls, workers


@pytest.mark.parametrize(
    ("shard_items", "queue_mib", "calls"),
    [(12_800, 1024, 8), (16, 1024, 64), (12_800, 24, 3), (16, 24, 24), (12_800, 1, 2)],
)
def test_an_engine_holds_four_times_its_capacity_however_small_the_shards(shard_items, queue_mib, calls):
    job = SimpleNamespace(engine=SimpleNamespace(queue_mib=queue_mib))
    resolved = SimpleNamespace(job=job, family=SimpleNamespace(patches_per_row=4, hidden_size=512))
    parts = [SimpleNamespace(items=shard_items, requests=shard_items, embedding_rows=64 * shard_items)] * 3
    assert engine_calls(resolved, parts, 256, 128, PACES["gpu"]) == calls


@pytest.mark.parametrize(("device", "cpus", "tasks"), [("gpu", 16, 13), ("gpu", 4, 4), ("cpu", 16, 16)])
def test_resizing_time_is_spread_over_the_tasks_that_fit(monkeypatch, device, cpus, tasks):
    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": {"CPU": cpus, "GPU": 1}}])
    placement = Placement("vllm", device, Pool(1, 1), Pool(1, 1))
    assert workers(Cluster(cpus, 1, 1, False, "gpu"), placement, 3)["prepare"] == tasks
