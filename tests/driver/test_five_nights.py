"""Five nights as an operator has them: commands, Ray nodes with logical GPUs, and a bucket."""

import json

import pytest

from pipeline.io import storage
from pipeline.report.status import read_status
from tests.support.chaos import read_rows
from tests.support.jobs import run_command, save_job, wait_for, write_shard
from tests.support.nodes import head_node
from tests.support.stand_in import requests_seen

pytestmark = [pytest.mark.ray, pytest.mark.s3, pytest.mark.long]


def test_five_nights(tmp_path, job, store, oracle):
    out, tickets = f"{store.uri}/out", tmp_path / "tickets"
    job["output"], job["run"] = {"uri": out}, {"max_error_rate": 0.1, "gpu_hour_price": 3}
    job["engine"]["args"]["capacity"] = 2
    job["encoder"] = {"mode": "pool"}  # on two GPUs `auto` sends pixels, and the oracle knows embeddings
    path = save_job(tmp_path, job)

    def arrive(name, numbers, **columns):
        write_shard(tmp_path / "in" / f"{name}.parquet", numbers, **columns)

    def text(name):
        return storage.read_bytes(f"{out}/{name}").decode()

    def night(status=0, settings=None):
        with nodes.drive(path, settings or {}) as driver:
            driver.finish(status)
        return json.loads(text("_summary.json"))

    with head_node() as nodes:
        nodes.add(gpus=2, cpus=2)

        arrive("1", [*range(40), *range(20)])
        first = night()
        assert 0 < first["gpu_hours"] < 2 * first["seconds"]["total"] / 3600
        assert first["cost"] == 3 * first["gpu_hours"] == pytest.approx(2 * first["cost_saved"])

        arrive("2", range(40, 48), image=[b"not a picture"] * 8)
        arrive("3", [48, 49])
        assert "8 of 10 new rows failed" in night(status=1)["error"]
        assert read_status(out, 0).state == "failed" and "Failed 2.parquet row 7" in text("_run.log")

        for number in range(5, 11):
            arrive(number, range(10 * number, 10 * number + 10))
        tickets.mkdir()  # and with none in it, no request is answered
        with nodes.drive(path, {"engine.args.tickets": tickets}):  # it is killed on leaving
            wait_for(lambda: "mmpipe: index: 6 shards" in text("_run.log"))
        killed = read_status(out, 0).runs[0]
        assert killed.outcome == "killed" and killed.id in text("_run.log")

        capped = night(settings={"run.max_gpu_hours": 1e-6, "engine.args.delay": 0.5})
        assert "run.max_gpu_hours" in capped["stopped"] and "_SUCCESS" not in storage.list_names(out)
        answered = len(requests_seen(tmp_path / "seen"))
        assert 42 < answered < 102

        arrive("2", range(40, 48))
        (tmp_path / "in/3.parquet").unlink()
        last = night()
        assert last["requests_generated"] == 110 - answered

    shown = run_command("status", out).stdout
    runs = read_status(out, 0).runs
    assert [run.outcome for run in runs] == ["finished", "stopped", "killed", "failed", "finished"]
    assert all(f"{run.id[:8]}  {run.outcome}" in shown for run in runs) and "8 of 10 new rows failed" in shown
    assert (sum(run.rows_new for run in runs), runs[0].rows_removed) == (138, 2)
    assert sum(run.requests_generated for run in runs) == len(requests_seen(tmp_path / "seen")) == 110
    assert sum(name.endswith(".log") for name in storage.list_names(f"{out}/_state/runs")) == 3
    rows = read_rows(out)
    assert len(rows) == 128
    assert [row for row in rows if not oracle.matches(row["caption"], row["number"])] == []
