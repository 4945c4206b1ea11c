"""The main job from and to a real S3 server."""

import json

import pytest

from pipeline.config.jobfile import load_job
from pipeline.driver import flow
from pipeline.errors import OutputBusyError
from pipeline.io import storage
from pipeline.runners import dataflow
from pipeline.state.folder import StateFolder
from pipeline.state.lease import Lease
from tests.support.chaos import read_rows
from tests.support.jobs import picture, run_command, save_job, write_shard
from tests.support.local import LocalRunner
from tests.support.s3 import SECRET_KEY

pytestmark = pytest.mark.s3


@pytest.mark.ray
def test_a_job_runs_from_bucket_to_bucket_and_then_has_nothing_to_do(tmp_path, job, store, oracle):
    write_shard(tmp_path / "a.parquet", [1, 2, 1])
    storage.write_bytes(f"{store.uri}/in/a.parquet", (tmp_path / "a.parquet").read_bytes())
    storage.write_bytes(f"{store.uri}/in/deep/3.png", picture(3))
    storage.write_bytes(f"{store.uri}/in/deep/b.jsonl", b'{"number": 3, "image": "3.png"}\n')
    job["input"] = {"uri": f"{store.uri}/in/**/[ab].*"}
    job["output"] = {"uri": f"{store.uri}/out", "state": f"{store.uri}/state"}
    path = save_job(tmp_path, job)

    first, second = (run_command("run", path, "--json") for _ in range(2))

    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert [json.loads(run.stdout)["requests_generated"] for run in (first, second)] == [3, 0]
    rows = read_rows(f"{store.uri}/out")
    assert [row["number"] for row in rows] == [1, 2, 1, 3]
    assert all(oracle.matches(row["caption"], row["number"]) for row in rows)
    assert {"_SUCCESS", "_summary.json", "_run.log"} < set(storage.list_names(f"{store.uri}/out"))
    assert storage.list_names(f"{store.uri}/state/answers")
    assert SECRET_KEY.encode() not in storage.read_bytes(f"{store.uri}/out/_run.log")


@pytest.mark.parametrize("pictures", [2, 40], ids=["asked one by one", "listed"])
def test_a_replaced_picture_and_cut_files_are_noticed_in_a_bucket(job, store, oracle, pictures):
    root = f"{store.uri}/{pictures}"
    for number in range(pictures):
        storage.write_bytes(f"{root}/in/{number}.png", picture(number))
    storage.write_bytes(f"{root}/in/a.csv", b"image\n" + b"".join(b"%d.png\n" % number for number in range(pictures)))

    def run():
        with dataflow.in_process():
            return flow.run(
                load_job(job, {"input.uri": f"{root}/in/a.csv", "output.uri": f"{root}/out"}), LocalRunner()
            )

    assert run().requests_generated == pictures and run().seconds["index"] == 0
    storage.write_bytes(f"{root}/in/1.png", picture(99))
    assert run().requests_generated == 1
    for name, file in storage.walk(f"{root}/out", lambda _: True).items():
        if name.startswith(("part-", "_state/index/")):
            storage.write_bytes(file.uri, storage.read_bytes(file.uri)[:100])
    assert run().requests_generated == 0 and oracle.matches(read_rows(f"{root}/out")[1]["caption"], 99)


def test_an_output_that_refuses_our_credentials_is_bad_configuration(tmp_path, job, store, monkeypatch):
    write_shard(tmp_path / "in/a.parquet", [1])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    result = run_command("run", save_job(tmp_path, job), "--output", f"{store.uri}/refused")
    assert result.returncode == 2 and result.stderr.count("\n") == 1, result.stderr


def test_the_lease_holds_in_a_bucket(store):
    state = StateFolder(f"{store.uri}/leased")
    with Lease(state, 60) as claim:
        assert not storage.create_bytes(claim.uri, b"{}")
        with pytest.raises(OutputBusyError), Lease(state, 60):
            pass
    with Lease(state, 60), pytest.raises(OutputBusyError):
        claim.verify()
