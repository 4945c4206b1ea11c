"""What `mmpipe k8s` prints, without a server."""

import json
import re
import runpy
import shlex
import sys

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pipeline.cli import main
from pipeline.config.jobfile import load_job, parse_setting
from pipeline.config.nodes import GPU_NODES, declared_groups
from pipeline.errors import ConfigError
from pipeline.k8s.manifests import render, to_yaml
from pipeline.k8s.options import Options, name_from
from pipeline.k8s.sizing import pinned
from pipeline.planning.placement import Cluster, place
from pipeline.state.folder import StateFolder
from pipeline.state.lease import Lease
from tests.ops.support import (
    IMAGE,
    NIGHTLY,
    ROOT,
    SHIPPED,
    container_of,
    groups_of,
    job_spec,
    output_of,
    program,
    rendered,
    run,
    variables_of,
)
from tests.support.jobs import save_job, stand_in_job, write_shard

SMALL = ROOT / "conf/smolvlm.yaml"
JOB = {"input": {"uri": "s3://b/in"}, "output": {"uri": "s3://b/out"}, "model": {"name": "a/b"}}


def job_in(words):
    assert words[:2] == ["mmpipe", "run"] and set(words[2::2]) == {"--set"}
    return load_job(None, dict(map(parse_setting, words[3::2])))


@pytest.mark.parametrize(
    ("conf", "flags", "pods"),
    [
        ("smolvlm", "", {"gpu": (1, 1)}),
        ("smolvlm", "--set engine.replicas=[1,4]", {"engine": (4, 1), "encoder": (1, 1)}),
        ("smolvlm", "--set encoder.replicas=3 --set encoder.gpu_memory=0.5", {"engine": (1, 1), "encoder": (2, 1)}),
        ("smolvlm", "--set engine.args.tp=2 --set engine.args.dp=2 --set encoder.mode=engine", {"engine": (1, 4)}),
        ("qwen3_5", "", {"engine": (3, 2), "encoder": (2, 1)}),
        ("llama4", "", {"engine": (1, 4), "encoder": (1, 1)}),
        ("llama4", "--set engine.pipeline_parallel=3", {"engine": (3, 4), "encoder": (1, 1)}),
        ("inkling", "", {"engine": (3, 8)}),
        ("inkling", "--node-gpus 4", {"engine": (6, 4)}),
    ],
)
def test_the_job_fills_the_pods_that_it_is_given(monkeypatch, conf, flags, pods):
    spec = job_spec(rendered(ROOT / f"conf/{conf}.yaml", *flags.split()))
    groups = groups_of(spec)
    gpus = {
        name: int(container_of(group)["resources"]["limits"].get("nvidia.com/gpu", 0)) for name, group in groups.items()
    }
    assert {name: (groups[name]["maxReplicas"], count) for name, count in gpus.items() if count} == pods
    assert set(groups) == {"head", "cpu", *pods}
    assert all(group["replicas"] == group["minReplicas"] == 0 for name, group in groups.items() if name != "head")

    monkeypatch.setenv(GPU_NODES, variables_of(groups["head"])[GPU_NODES])
    assert declared_groups() == [(size, most) for most, size in pods.values()]
    job = job_in(shlex.split(spec["entrypoint"]))
    assert job.engine.backend == "vllm"
    total, largest = sum(most * size for most, size in pods.values()), max(gpus.values())
    most, size = pods.get("engine") or pods["gpu"]
    for has_tower in (True,) if job.encoder.mode == "pool" else (True, False):  # a job may have models of both sorts
        placed = place(job, Cluster(0, total, largest, True, "gpu"), has_tower)
        assert placed.engines.most * job.engine.gpus == most * size
        assert placed.spans_nodes == (job.engine.gpus > size)
        assert bool(placed.encoders) == (has_tower and set(pods) != {"engine"})


@pytest.mark.parametrize("text", ["8", "0x2", "2x", "2x8;1x1"])
def test_a_bad_declaration_of_nodes_is_refused(monkeypatch, text):
    monkeypatch.setenv(GPU_NODES, text)
    with pytest.raises(ConfigError, match="NODESxGPUS"):
        declared_groups()


@settings(max_examples=60, deadline=None)
@given(st.text(st.characters(exclude_categories=["Cs"]), min_size=1))
@example('It\'s "$HOME" $(RAY_ADDRESS) $$5 `date`; {{ a }} \\n \\\n\t#é 🙂  \u2028\x85 no: [')
@example("null")
@example("1e3")
@pytest.mark.slow
def test_text_survives_yaml_kubernetes_and_the_shell(text):
    tasks = {f"a.{text}": {"prompt": text, "stop": [text]}, "plain": {}}
    job = load_job(JOB | {"tasks": tasks, "engine": {"args": {"text": text, "rate": 1e-5, "on": [True, None]}}})
    line = yaml.safe_load(to_yaml(*render(job, Options("a", IMAGE))))["spec"]["entrypoint"]
    assert "$" not in line
    words = run("bash", "-c", f"printf '%s\\0' {line} ;").stdout.split("\0")[:-1]
    assert job_in(words) == pinned(job)


@pytest.mark.parametrize(
    "setting",
    [
        "input.uri=https://user:hunter2@example.com/a.parquet",
        "output.uri=s3://key:hunter2@bucket/out",
        "output.state=az://box/state?sig=hunter2",
        "input.allow_paths=['https://example.com/a?X-Amz-Signature=hunter2']",
        "tasks.caption.lora=https://hunter2@example.com/lora",
        "tasks.caption.model.name=s3://key:hunter2@bucket/model",
        "tasks.schema.model.name=s3://key:hunter2@bucket/model",
        "engine.args.hf-token=hunter2",
        "engine.args.model_loader_extra_config.aws_secret_access_key=hunter2",
    ],
)
def test_a_credential_in_the_job_is_refused(capsys, setting):
    assert main(["k8s", str(SMALL), "--image", IMAGE, "--set", setting]) == 2
    printed = capsys.readouterr()
    assert not printed.out and "Secret" in printed.err and "hunter2" not in printed.err
    assert setting.partition("=")[0] in printed.err


def test_credentials_come_from_a_secret_or_an_account_alone(monkeypatch):
    for name in ("AWS_SECRET_ACCESS_KEY", "HF_TOKEN"):
        monkeypatch.setenv(name, "hunter2")
    harmless = ["--input", "s3://b/2024-0?/day=1/*.parquet", "--prompt", "Is it https://example.com/?a=b"]
    harmless += ["--set", "tasks.generated_text.when=url != 'https://example.com/?a=b'"]
    objects = rendered(SMALL, "--secret", "keys", "--service-account", "labeller", *harmless)
    assert "hunter2" not in json.dumps(objects)
    for group in groups_of(job_spec(objects)).values():
        assert container_of(group)["envFrom"] == [{"secretRef": {"name": "keys", "optional": False}}]
        assert group["template"]["spec"]["serviceAccountName"] == "labeller"


def test_local_paths_need_a_volume(capsys):
    local = [SMALL, "--input", "/data/in", "--output", "/database/out"]
    head = groups_of(job_spec(rendered(*local, "--volume", "disk:/data/", "--volume", "models:/cache")))["head"]
    assert re.findall(r"(\S+) is a local path", capsys.readouterr().err) == ["output.uri"]
    volumes = {volume["name"]: volume for volume in head["template"]["spec"]["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container_of(head)["volumeMounts"]}
    assert mounted.pop("/dev/shm")["emptyDir"]["medium"] == "Memory"
    claims = {path: volume["persistentVolumeClaim"]["claimName"] for path, volume in mounted.items()}
    assert claims == {"/cache": "models", "/data": "disk"}


def test_a_tasks_own_models_reach_the_run_and_get_disk():
    small = {"name": "a/small", "revision": "1.10", "chat_template_kwargs": {"price": "$5"}}
    tasks = {
        "plain": {"prompt": "What?"},
        "own": {"prompt": "Why?", "model": {"name": "a/large"}, "retry": [{"max_tokens": 9}]},
        "smaller": {"prompt": "How?", "model": {"name": "a/large", "max_pixels": 4096}},
        "choice": {"prompt": "Is it?", "choices": ["yes", "no"], "cascade": {"model": small}},
    }
    job = load_job(JOB | {"tasks": tasks})
    [manifest] = render(job, Options("a", IMAGE))
    assert job_in(shlex.split(manifest["spec"]["entrypoint"])) == pinned(job)
    assert disks_of(manifest["spec"])["gpu"] == "60Gi"

    small["name"] = "s3://key:hunter2@bucket/model"
    with pytest.raises(ConfigError, match=r"tasks\.choice\.cascade\.model\.name holds a credential"):
        render(load_job(JOB | {"tasks": tasks}), Options("a", IMAGE))


def test_a_job_needs_no_model_of_its_own_if_every_task_has_one():
    tasks = {name: {"prompt": "What?", "model": {"name": f"a/{name}"}} for name in ("first", "second")}
    job = JOB | {"model": None, "tasks": tasks}
    [manifest] = render(load_job(job), Options("a", IMAGE))
    assert disks_of(manifest["spec"])["gpu"] == "40Gi"
    with pytest.raises(ConfigError, match="names no model"):
        render(load_job(job | {"tasks": tasks | {"third": {"prompt": "Why?"}}}), Options("a", IMAGE))


def disks_of(spec):
    resources = {name: container_of(group)["resources"] for name, group in groups_of(spec).items()}
    assert not any("ephemeral-storage" in amounts["limits"] for amounts in resources.values())
    return {name: amounts["requests"].get("ephemeral-storage") for name, amounts in resources.items()}


@pytest.mark.parametrize(
    ("flags", "disks", "advised"),
    [
        ([], ["1Gi", "1Gi", "40Gi", "10Gi"], True),
        (["--cache-gib", "75"], ["1Gi", "1Gi", "75Gi", "10Gi"], False),
        (["--volume", "models:/cache"], [None] * 4, False),
    ],
)
def test_pods_ask_for_disk_unless_a_volume_holds_the_models(capsys, flags, disks, advised):
    assert list(disks_of(job_spec(rendered(ROOT / "conf/qwen3_5.yaml", *flags))).values()) == disks
    assert ("40 GiB of disk" in capsys.readouterr().err) == advised


@pytest.mark.parametrize("layers", [[-1], [30], [0, -1]])
def test_the_run_chooses_the_engine_for_hidden_states(layers):
    """Layer 30 may be the model's last, which vLLM gives."""
    job = load_job(JOB | {"tasks": {"states": {"prompt": "What?", "hidden_states": {"layers": layers}}}})
    [manifest] = render(job, Options("a", IMAGE))
    assert job_in(shlex.split(manifest["spec"]["entrypoint"])).engine.backend == "auto"


@given(st.text())
def test_any_file_name_gives_a_valid_name(text):
    name = name_from(text)
    assert len(name) <= 36 and re.fullmatch("[a-z]([-a-z0-9]*[a-z0-9])?", name)


def test_long_names_stay_apart():
    assert name_from("x" * 50 + "a") != name_from("x" * 50 + "b")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--name", "x" * 37], "at most 36"),
        (["--name", "1st"], "such as mmpipe-1st"),
        (["--image", "two words"], "--image"),
        (["--schedule", "TZ=UTC 0 2 * * *"], "--time-zone"),
        (["--schedule", "0 2 * *"], "five cron fields"),
        (["--schedule", "60 2 * * *"], "minute"),
        (["--schedule", "0 5-2 * * *"], "hour"),
        (["--schedule", "*/0 * * * *"], "minute"),
        (["--schedule", "0 2 * * 7"], "weekday"),
        (["--schedule", "@daily", "--time-zone", "Paris"], "Europe/Paris"),
        (["--time-zone", "UTC"], "needs --schedule"),
        (["--plain-cronjob"], "needs --schedule"),
        (["--kustomize", "unwritten"], "needs --schedule"),
        (["--volume", "disk"], "CLAIM:/PATH"),
        (["--secret", "A=b"], "--secret"),
        (["--pull-secret", "A=b"], "--pull-secret"),
        (["--service-account", "x" * 51], "at most 50"),
        (["--service-account", "1st"], "start with a letter"),
        (["--cache-gib", "0"], "--cache-gib"),
        (["--node-gpus", "0"], "--node-gpus"),
        (["--deadline-hours", "nan"], "--deadline-hours"),
        (["--set", "output="], "no output"),
        (["--set", "engine.backend=transformers", "--set", "encoder.mode=engine"], "needs vLLM"),
        (["--prompt", "x" * 130_000], "too long"),
    ],
)
def test_what_the_cluster_would_refuse_is_refused_here(capsys, flags, words):
    assert main(["k8s", str(SMALL), "--image", IMAGE, *flags]) == 2
    printed = capsys.readouterr()
    assert not printed.out and printed.err.count("\n") == 1 and words in printed.err


def test_only_a_scheduled_run_counts_a_busy_output_as_success(tmp_path, cheap_model, capsys, monkeypatch):
    write_shard(tmp_path / "in/a.parquet", [1])
    job = save_job(tmp_path, stand_in_job(tmp_path, cheap_model))
    monkeypatch.setattr("pipeline.runners.cluster.connected", lambda: pytest.fail("it joined Ray"))
    kinds = ([], NIGHTLY, [*NIGHTLY, "--plain-cronjob"])
    commands = [shlex.split(job_spec(rendered(job, *flags))["entrypoint"])[1:] for flags in kinds]
    with Lease(StateFolder(str(tmp_path / "out")), 60):
        assert [main(command) for command in commands] == [75, 0, 0]
    assert capsys.readouterr().out.count("Skipped. Another run") == 2


def test_json_holds_the_same_objects(capsys):
    flags = [*map(str, SHIPPED), *NIGHTLY, "--plain-cronjob"]
    assert main(["k8s", *flags, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["items"] == list(rendered(*flags).values())


def test_the_shipped_tree_is_current(tmp_path):
    """docs/clusters.md has the command that rewrites it."""
    assert rendered(*SHIPPED, *NIGHTLY, "--kustomize", tmp_path) == {}

    def files(folder):
        texts = {path.relative_to(folder): path.read_text() for path in folder.rglob("*.yaml")}
        return {name: re.sub("rayVersion: .*", "", text) for name, text in texts.items()}

    assert files(tmp_path) == files(ROOT / "k8s") != {}


def test_rendering_imports_nothing_heavy():
    script = (
        f"import sys; from pipeline.cli import main; main(['k8s', sys.argv[1], '--image', {IMAGE!r}]);"
        "print(sorted({'ray', 'torch', 'vllm', 'transformers'} & set(sys.modules)))"
    )
    assert output_of(sys.executable, "-c", script, SMALL).endswith("\n[]\n")


@pytest.mark.parametrize("version", ["2.9.3", "3.0.0.dev0"])
def test_the_submitted_script_refuses_a_cluster_with_another_ray(monkeypatch, capsys, version):
    monkeypatch.setattr("importlib.metadata.version", {"ray": version}.get)
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(ROOT / "jobs/run.py"), run_name="__main__")
    assert f"has Ray {version}, and mmpipe needs ray" in capsys.readouterr().err


def test_the_dockerfile_passes_its_linter():
    # The slow checks would ask a registry about the base image.
    flags = ["--no-config", "--slow-checks", "off", "--fail-level", "warning", "--context", ROOT]
    output_of(program("tally"), "lint", *flags, ROOT / "k8s/Dockerfile")
