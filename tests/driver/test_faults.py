"""Engines that die, and jobs that are doomed."""

import gc
import threading

import pytest
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

import pipeline
from pipeline.report.status import read_status
from pipeline.runners.coordinator import Coordinator
from pipeline.runners.pacing import PACES
from tests.support.checkpoints import write_checkpoint
from tests.support.jobs import read_output, wait_for, write_shard

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("local_ray")]


def test_a_request_that_kills_engines_is_set_aside(tmp_path, job, oracle):
    texts = ["poison" if number == 9 else "fine" for number in range(24)]
    write_shard(tmp_path / "in/a.parquet", list(range(24)), text=texts)
    job["tasks"] = {"caption": {"prompt": "{{ text }}"}}
    job["engine"]["args"] |= {"kill_on": "poison", "delay": 0.01}

    summary = pipeline.run(job)

    rows = read_output(tmp_path / "out")
    assert summary.rows_failed == 1 and rows.pop(9)["error"]["code"] == "engine_killed"
    assert all(oracle.matches(row["caption"], row["number"]) for row in rows)
    starts = len(list((tmp_path / "seen").iterdir()))
    pipeline.run(job)
    assert len(list((tmp_path / "seen").iterdir())) == starts


@pytest.fixture
def actors(local_ray):
    """Lists the run's live actors. Garbage collection is off, as it would free them by chance."""

    def live():
        names = [
            each["ActorClassName"] for each in local_ray._private.state.actors().values() if each["State"] != "DEAD"
        ]
        return [name for name in names if "MapWorker" in name or name == Coordinator.__name__]

    gc.disable()
    yield live
    gc.enable()


def test_a_doomed_job_stops_early_and_frees_its_actors(tmp_path, job, actors):
    write_shard(tmp_path / "in/a.parquet", list(range(1500)))
    job["engine"]["args"] |= {"refuse_on": "Describe", "delay": 0.1}

    with pytest.raises(pipeline.MmpipeError, match=r"above run\.max_error_rate"):
        pipeline.run(job, set={"run.max_error_rate": 0.5})

    status = read_status(str(tmp_path / "out"), 1)
    assert status.state == "failed" and 100 <= status.errors["refused"] < 1500
    wait_for(lambda: not actors(), 30)


@pytest.fixture
def wide_model(tmp_path):
    """Each of its embeddings takes 2 MiB."""
    wide = {"hidden_size": 8192, "num_hidden_layers": 0, "vocab_size": 512}
    return write_checkpoint(
        "smolvlm", tmp_path / "model", cheap=True, dtype="float32", text=wide, vision={"image_size": 256}
    )


@pytest.mark.timeout(240)
def test_parcels_larger_than_the_queues_pass_one_at_a_time(tmp_path, job, wide_model):
    write_shard(tmp_path / "in/a.parquet", list(range(40)))
    job["engine"]["args"]["capacity"] = 4
    assert pipeline.run(job, model=wide_model, set={"run.queue_mib": 1}).requests_generated == 40


@pytest.mark.long
def test_a_slow_engine_holds_the_encoder_back(tmp_path, job, wide_model, local_ray):
    # 600 embeddings would not fit in this cluster's object store.
    write_shard(tmp_path / "in/a.parquet", list(range(600)))
    job["engine"]["args"] |= {"delay": 0.1, "capacity": 4}
    budget = {"engine.queue_mib": 32, "run.queue_mib": 128}
    stats = []

    def sample():
        state = get_state_from_address(local_ray.get_runtime_context().gcs_address)
        while not ended.wait(0.2):
            stats.append(get_memory_info_reply(state).store_stats)

    ended = threading.Event()
    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        assert pipeline.run(job, model=wide_model, set=budget).requests_generated == 600
    finally:
        ended.set()
        sampler.join()
    unweighed = 16 * PACES["cpu"].encoder_calls  # MiB in the parcels that begin before Ray has seen the size of one
    assert 8 << 20 < max(stat.object_store_bytes_used for stat in stats) <= (128 + unweighed) << 20
    assert stats[-1].spilled_bytes_total == 0


def test_a_full_disk_leaves_a_state_that_resumes(tmp_path, job, oracle):
    write_shard(tmp_path / "in/a.parquet", [1, 2])
    with pytest.raises(OSError, match="No space left"):
        pipeline.run(job, set={"engine.args.disk_full": True})
    assert not (tmp_path / "out/_SUCCESS").exists() and not list((tmp_path / "out").rglob("*.tmp"))
    assert pipeline.run(job).failure is None
    assert all(oracle.matches(row["caption"], row["number"]) for row in read_output(tmp_path / "out"))
