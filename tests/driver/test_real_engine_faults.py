"""A real vLLM engine, killed in the middle of a job."""

import json

import pytest

from pipeline.report.status import read_status
from tests.engines.support import engine_processes
from tests.support.checkpoints import write_checkpoint
from tests.support.jobs import read_output, save_job, stand_in_job, start_command, wait_for, write_shard

pytestmark = [pytest.mark.ray, pytest.mark.vllm, pytest.mark.long]


def test_a_killed_engine_core_is_restarted_and_its_work_redone(tmp_path):
    model = write_checkpoint("smolvlm", tmp_path / "model", dtype="float32")
    write_shard(tmp_path / "in/a.parquet", list(range(60)))
    job = stand_in_job(tmp_path, model, engine={"backend": "vllm", "args": {"max_num_seqs": 1}})
    job["run"] = {"lease_seconds": 0.6}
    job["tasks"]["caption"]["max_tokens"] = 8
    driver = start_command("run", save_job(tmp_path, job), "--json")
    try:
        [core] = wait_for(lambda: engine_processes(driver.pid))
        wait_for(lambda: "left" in (read_status(str(tmp_path / "out"), 1).progress or ""))
        core.kill()
        wait_for(lambda: set(engine_processes(driver.pid)) - {core})
        stdout, stderr = driver.communicate(timeout=400)
    finally:
        driver.kill()
    assert driver.returncode == 0, stderr
    assert json.loads(stdout)["rows_failed"] == 0
    rows = read_output(tmp_path / "out")
    assert [row["number"] for row in rows] == list(range(60))
    assert all(row["caption_info"]["completion_tokens"] for row in rows)
