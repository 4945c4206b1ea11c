"""What a GPU engine holds at once, with real parcels."""

from dataclasses import replace

import pytest

from pipeline.config.jobfile import load_job
from pipeline.planning.placement import Cluster, Placement, Pool, with_queue
from pipeline.runners import pacing
from tests.support.jobs import stand_in_job, write_shard
from tests.support.local import LocalRunner, run_locally

ONE_GPU = Placement("vllm", "gpu", Pool(1, 1), Pool(1, 1))


def test_small_shards_fill_parcels_as_a_large_one_does(tmp_path, cheap_model, monkeypatch):
    for shard in range(16):
        write_shard(tmp_path / f"in/{shard}.parquet", [2 * shard, 2 * shard + 1])
    sizes, submit = [], LocalRunner.submit

    def watch(runner, resolved, state, run, placement, work, report, more):
        def count(parcel):
            sizes.append(parcel.counts["requests_generated"])
            report(parcel)

        return submit(runner, resolved, state, run, placement, work, count, more)

    monkeypatch.setattr(LocalRunner, "submit", watch)
    run_locally(stand_in_job(tmp_path, cheap_model))
    assert sizes == [8] * 4  # half of the stand-in's capacity each


@pytest.mark.parametrize("queue_mib", [64, 1024, 100_000])
def test_an_engine_holds_four_times_its_capacity_within_its_bytes(queue_mib):
    placement = replace(ONE_GPU, queue_mib=queue_mib)
    calls = pacing.engine_calls(placement)
    assert calls * pacing.parcel_bytes(placement) == queue_mib << 20
    assert calls * pacing.parcel_requests(placement, 1000, 10**6) == 4000


@pytest.mark.parametrize(
    ("width", "store_gib", "engine", "on_gpu", "mib"),
    [
        (576, 40, {}, 1, 1024),
        (4096, 40, {}, 1, 4096),
        (16_384, 40, {}, 1, 10_240),
        (16_384, 40, {"tensor_parallel": 2}, 1, 16_384),
        (4096, 24, {}, 3, 2048),
        (4096, 2, {}, 1, 1024),
        (4096, 0, {}, 1, 1024),
        (4096, 40, {"queue_mib": 64}, 1, 64),
    ],
)
def test_an_engines_queue_grows_with_the_models_width_as_far_as_memory_allows(width, store_gib, engine, on_gpu, mib):
    job = load_job({"input": {"uri": "x"}, "engine": engine})
    cluster = Cluster(16, 1, 1, False, "gpu", store_bytes=store_gib << 30)
    assert with_queue(job, replace(ONE_GPU, engines_on_gpu=on_gpu), cluster, width).queue_mib == mib


@pytest.mark.parametrize(("device", "cpus", "tasks"), [("gpu", 16, 13), ("gpu", 4, 4), ("cpu", 16, 16)])
def test_resizing_time_is_spread_over_the_tasks_that_fit(monkeypatch, device, cpus, tasks):
    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": {"CPU": cpus, "GPU": 1}}])
    placement = Placement("vllm", device, Pool(1, 1), Pool(1, 1))
    assert pacing.workers(Cluster(cpus, 1, 1, False, "gpu"), placement, 3)["prepare"] == tasks
