"""The real `ray job submit`, on a cluster whose workers arrive after the job."""

import contextlib
import io
import json
import shlex
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from ray.util.state import list_placement_groups

from pipeline.config.nodes import ROLE_LABEL
from pipeline.io import storage
from tests.ops import engine
from tests.ops.ray_cluster import RayCluster
from tests.ops.support import NIGHTLY, groups_of, job_spec, program, rendered, run, variables_of
from tests.support.chaos import read_rows
from tests.support.jobs import Oracle, picture, save_job, stand_in_job, wait_for
from tests.support.s3 import SECRET_KEY
from tests.support.stand_in import requests_seen

pytestmark = [pytest.mark.ray, pytest.mark.s3]


@pytest.fixture(scope="module")
def cluster(store, tmp_path_factory):
    started = RayCluster(tmp_path_factory.mktemp("nodes"))
    with started.head():
        yield started


@pytest.fixture
def job(tmp_path, store, cheap_model):
    """400 rows that ask 300 questions, and a row whose picture is damaged."""
    numbers = [*range(300), *range(100), -1]
    images = [picture(number) if number >= 0 else b"damaged" for number in numbers]
    pq.write_table(pa.table({"number": numbers, "image": images}), file := io.BytesIO())
    root = f"{store.uri}/{tmp_path.name}"
    storage.write_bytes(f"{root}/in/a.parquet", file.getvalue())
    places = {"input": {"uri": f"{root}/in"}, "output": {"uri": f"{root}/out"}}
    return stand_in_job(tmp_path, cheap_model, **places, tasks={"caption": {"prompt": "Row {{ number }}!"}})


def summary_of(job):
    return json.loads(storage.read_bytes(f"{job['output']['uri']}/_summary.json"))


def wait_during(cluster, name, condition):
    def while_it_runs():
        assert not cluster.client.get_job_status(name).is_terminal(), cluster.client.get_job_logs(name)
        return condition()

    return wait_for(while_it_runs, 120)


def test_a_job_is_submitted_watched_stopped_and_resumed(cluster, checkout, job, tmp_path, cheap_model):
    job["engine"]["args"]["refuse_on"] = "0!"
    entry = ["--working-dir", ".", "--", "python", "jobs/run.py", save_job(tmp_path, job)]
    slow = ["--set", "engine.args.delay=0.5", "--set", "engine.args.capacity=2"]
    patient = ["--runtime-env-json", json.dumps({"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "60"}})]
    first = cluster.job("submit", "--no-wait", "--submission-id", "slow", *patient, *entry, *slow, cwd=checkout)
    assert first.returncode == 0, first.stdout + first.stderr
    wait_during(cluster, "slow", lambda: cluster.client.get_job_info("slow").driver_info)

    with cluster.worker(cpus=2):
        moving = ["requests_generated", "requests_failed", "media_encoded", "prompt_tokens", "completion_tokens"]
        moving = [f"{name}_total" for name in moving] + ["queue_bytes:embeddings"]
        fixed = {"rows_indexed": 401, "rows_failed": 1, "rows_published": 0}
        fixed |= {"requests_reused_total": 100, "media_reused_total": 100}
        seen = {}

        def scraped_all():
            seen.update(cluster.metrics())
            return fixed.keys() <= seen.keys() and all(name in seen and seen[name].value > 0 for name in moving)

        wait_during(cluster, "slow", scraped_all)
        assert cluster.job("stop", "slow").returncode == 0
        assert cluster.client.get_job_status("slow") == "STOPPED"
        done = len(requests_seen(tmp_path / "seen"))
        resumed = cluster.job("submit", *entry, cwd=checkout)

    assert {name: seen[name].value for name in fixed} == fixed
    assert {sample.labels["output"] for sample in seen.values()} == {job["output"]["uri"]}
    assert {"queue_bytes:fetched", "queue_bytes:prepared"} < seen.keys()
    assert seen["requests_generated_total"].value <= done < 270
    assert "Run the same command again to resume" in cluster.client.get_job_logs("slow")

    assert resumed.returncode == 0 and "succeeded" in resumed.stdout, resumed.stdout + resumed.stderr
    log = resumed.stdout[resumed.stdout.index("Engine:") : resumed.stdout.index("Output  ")]
    assert "Rows      401 in 1 shard(s), 41 failed" in log and log.count("\n") < 20 and SECRET_KEY not in resumed.stdout
    assert summary_of(job)["requests_generated"] == 270 - done
    oracle, rows = Oracle(cheap_model), read_rows(job["output"]["uri"])
    assert sum(oracle.matches(row["caption"], row["number"]) for row in rows if not row["error"]) == 360


@pytest.mark.long
def test_a_job_is_refused_until_the_workers_have_what_it_needs(cluster, checkout, job, tmp_path):
    path = save_job(tmp_path, job | {"engine": {"backend": "vllm"}})

    def submit(*arguments):
        result = cluster.job("submit", "--working-dir", ".", *arguments, cwd=checkout)
        return result.returncode, result.stdout + result.stderr

    with cluster.worker(cpus=2):
        status, log = submit("--", "python", "jobs/run.py", path)
        # The head would have said that vLLM itself is missing.
        assert status == 1 and "cannot find mmpipe's plugin" in log and "exit code 2" in log, log
        assert "Traceback" not in log

        status, log = submit("--runtime-env", "jobs/runtime_env.yaml", "--", "mmpipe", "plan", path)
        assert status == 0 and "Engine: vllm" in log and "300 to generate" in log, log

        # A worker that joins later installs for itself, under the limit that tasks inherit.
        limit = "ray.get(ray.remote(lambda: ray.get_runtime_context().runtime_env['config']).remote())"
        status, log = submit(
            "--runtime-env", "jobs/runtime_env.yaml", "--", "python", "-c", f"import ray; print({limit})"
        )
        assert status == 0 and "'setup_timeout_seconds': 3600" in log, log

        # This path is another folder on each node.
        status, log = submit("--", "python", "jobs/run.py", path, "--output", "/proc/self/cwd/out")
        assert status == 1 and "does not share" in log and "index:" not in log, log


@pytest.mark.long
def test_a_manifests_entrypoint_waits_for_its_gpus_and_then_has_nothing_to_do(cluster, checkout, wheel, job, tmp_path):
    job |= {"engine": {"backend": engine.BACKEND, "replicas": 2}, "encoder": {"mode": "engine"}}
    spec = job_spec(rendered(save_job(tmp_path, job), *NIGHTLY))
    groups = groups_of(spec)

    image = tmp_path / "image"
    cluster.head_python.pip("install", "--target", image, wheel)
    shutil.copytree(checkout / "tests", image / "tests")
    variables = variables_of(groups["head"]) | {"PYTHONPATH": str(image), "PATH": f"{image}/bin:/usr/bin:/bin"}
    variables |= {"XDG_CACHE_HOME": str(tmp_path), "HF_HOME": str(tmp_path)}  # in place of the pod's volume

    def submit(name):
        """As KubeRay's submitter does: the entrypoint is pasted into a shell line."""
        command = [program("ray"), "job", "submit", "--address", cluster.url, "--no-wait", "--submission-id", name]
        command += ["--runtime-env-json", json.dumps({"env_vars": variables})]
        assert run("bash", "-ce", "--", f"{shlex.join(command)} -- {spec['entrypoint']} ;").returncode == 0

    def finish(name):
        wait_for(lambda: cluster.client.get_job_status(name).is_terminal())
        assert cluster.client.get_job_status(name) == "SUCCEEDED", cluster.client.get_job_logs(name)
        return summary_of(job)

    def files():
        return storage.walk(job["output"]["uri"], lambda name: not name.startswith("_"))

    submit("first")
    with contextlib.ExitStack() as nodes:
        nodes.enter_context(cluster.worker(cpus=2, gpus=1, labels={ROLE_LABEL: "encoder"}))
        wanted = wait_during(cluster, "first", lambda: list_placement_groups(cluster.url))
        assert {group.state for group in wanted} == {"PENDING"}
        nodes.enter_context(cluster.worker(cpus=0, gpus=2, labels=groups["engine"]["labels"]))
        assert finish("first")["requests_generated"] == 300
    assert [row["caption"] for row in read_rows(job["output"]["uri"]) if not row["error"]] == ["engine"] * 400
    published = files()

    submit("second")
    summary = finish("second")
    assert (summary["rows"], summary["requests_generated"], summary["engine"]) == (401, 0, None)
    assert files() == published != {} and cluster.client.get_job_info("second").driver_info is None
