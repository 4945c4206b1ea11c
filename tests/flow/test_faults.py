"""Engines that die, and jobs that are doomed."""

import pytest

import pipeline
from pipeline.status import read_status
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


def test_a_doomed_job_stops_early_and_frees_its_actors(tmp_path, job, local_ray):
    write_shard(tmp_path / "in/a.parquet", list(range(1500)))
    job["engine"]["args"] |= {"refuse_on": "Describe", "delay": 0.1}

    with pytest.raises(pipeline.MmpipeError, match=r"above run\.max_error_rate"):
        pipeline.run(job, set={"run.max_error_rate": 0.5})

    status = read_status(str(tmp_path / "out"), 1)
    assert status.state == "unfinished" and 100 <= status.errors["refused"] < 1500

    def ours():
        actors = local_ray._private.state.actors().values()
        names = [actor["ActorClassName"] for actor in actors if actor["State"] != "DEAD"]
        return [name for name in names if "MapWorker" in name or "Ledger" in name]

    wait_for(lambda: not ours(), 30)
