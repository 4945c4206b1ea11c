"""The `mmpipe` command in a process of its own, where it starts its own Ray."""

import json
import signal

import psutil
import pyarrow.parquet as pq
import pytest

from tests.support.jobs import read_output, run_command, save_job, start_command, wait_for, write_shard
from tests.support.stand_in import requests_seen

pytestmark = pytest.mark.ray


@pytest.mark.long
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
def test_a_stopped_run_keeps_its_answers_and_resumes(tmp_path, job, oracle, stop):
    write_shard(tmp_path / "in/a.parquet", list(range(400)))
    path, out = save_job(tmp_path, job), tmp_path / "out"
    slow = ("--set", "engine.args.delay=0.25", "--set", "engine.args.capacity=2")
    first = start_command("run", path, *slow)
    try:
        wait_for(lambda: len(requests_seen(tmp_path / "seen")) >= 4)
        second = run_command("run", path)
        live = json.loads(run_command("status", out, "--json").stdout)
        workers = psutil.Process(first.pid).children(recursive=True)
        first.send_signal(stop)
        _, stderr = first.communicate(timeout=120)
    finally:
        first.kill()
    assert second.returncode == 75 and str(first.pid) in second.stderr
    assert (live["state"], live["rows"]) == ("running", 400)
    assert first.returncode == 128 + stop and "again to resume" in stderr
    assert not psutil.wait_procs(workers, timeout=20)[1] or all(map(is_gone, workers))

    done = len(requests_seen(tmp_path / "seen"))
    assert run_command("status", out, "--answers", tmp_path / "so-far").returncode == 0
    assert len(pq.read_table(tmp_path / "so-far")) == done < 400

    resumed = run_command("run", path, "--json", "--set", "engine.replicas=2")
    assert resumed.returncode == 0, resumed.stderr
    assert json.loads(resumed.stdout)["requests_generated"] == 400 - done
    assert all(oracle.matches(row["caption"], row["number"]) for row in read_output(out))
    assert all(
        line.split(":")[0] in ("Engine", "Encoder mode", "index", "infer", "assemble")
        for line in resumed.stderr.splitlines()
    )
    assert "Started a local Ray instance" in (out / "_run.log").read_text()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
