"""A job whose model's repository gets commits between its runs."""

import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from pipeline.errors import ConfigError, MmpipeError
from pipeline.planning import commits
from pipeline.state.manifest import open_output
from tests.stored import test_stored
from tests.support.checkpoints import write_adapter
from tests.support.hub import local_hub
from tests.support.jobs import read_output, stand_in_job, write_shard
from tests.support.local import plan_locally, run_locally

pytestmark = pytest.mark.slow

NAME = "maker/tiny"
CARD = {"README.md": b"A new card.", "LICENSE.txt": b"Terms.", "onnx/config.json": b"{}", "pytorch_model.bin": b"copy"}
UPDATE = {"run.update": True}


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def retrained(files, name="model.safetensors"):
    return {name: files[name][:-4] + b"\0\0\0\1"}


def generated(job, settings=None):
    return run_locally(job, settings)[0].requests_generated


@pytest.fixture
def hub(tmp_path):
    with local_hub(tmp_path / "cache") as hub:
        yield hub


@pytest.fixture
def job(hub, tmp_path, cheap_model):
    hub.commit(files_of(cheap_model))
    write_shard(tmp_path / "in/a.parquet", [0, 1])
    return stand_in_job(tmp_path, NAME)


def test_only_a_commit_that_changes_the_model_counts(hub, job, tmp_path, cheap_model):
    first, files = hub.branches["main"], files_of(cheap_model)
    assert generated(job) == 2
    hub.commit(CARD)
    del hub.commits[first]  # the publisher has squashed its history
    shutil.rmtree(tmp_path / "cache")  # and tonight's machine is new
    write_shard(tmp_path / "in/b.parquet", [1, 2])
    assert generated(job) == 1

    for change in ({"tokenizer.json": files["tokenizer.json"] + b" "}, {"code.py": b""}, retrained(files)):
        hub.commit(hub.commits[hub.branches["main"]], "trial")
        later = hub.commit(change, "trial")
        with pytest.raises(ConfigError, match=f"model.weights was '{first}' and is now '{later}'"):
            plan_locally(job, {"model.revision": "trial"})
        del hub.branches["trial"]
    hub.commit(retrained(files))
    assert generated(job, UPDATE) == 3
    hub.commit(files)
    assert generated(job, UPDATE) == 0


def test_a_new_output_finds_the_shared_answers_of_an_earlier_commit(hub, job, tmp_path):
    job["output"]["state"] = str(tmp_path / "shared")
    assert generated(job) == 2
    hub.commit(CARD)
    assert generated(job, {"output.uri": str(tmp_path / "other")}) == 0


@pytest.mark.parametrize("role", ["lora", "model", pytest.param("cascade", marks=pytest.mark.long)])
def test_a_tasks_adapter_or_model_is_treated_alike(hub, tmp_path, cheap_model, role):
    files = files_of(write_adapter(cheap_model, tmp_path / "adapter") if role == "lora" else cheap_model)
    hub.commit(files)
    write_shard(tmp_path / "in/a.parquet", [0])
    setting = {"lora": NAME, "model": {"name": NAME}, "cascade": {"model": {"name": NAME}}}[role]
    tasks = {"pet": {"prompt": "Which?", "choices": ["cat", "dog"], role: setting}}
    job = stand_in_job(tmp_path, cheap_model, tasks=tasks)
    assert generated(job) > 0
    hub.commit(CARD)
    assert generated(job) == 0
    hub.commit(retrained(files, "adapter_model.safetensors" if role == "lora" else "model.safetensors"))
    with pytest.raises(ConfigError, match=f"tasks.pet.{role}"):
        plan_locally(job)


@pytest.fixture
def first_format(hub, tmp_path, monkeypatch):
    """The stored sample, as if its folder's identity had been a commit. The card has changed since."""
    monkeypatch.chdir(shutil.copytree(Path(test_stored.__file__).with_name("v1"), tmp_path / "job"))
    for path in Path("in").iterdir():
        os.utime(path, (test_stored.WRITTEN,) * 2)
    commit = open_output("out")[1].settings["model"]["weights"]
    monkeypatch.setattr(commits, "COMMIT", "[0-9a-f]{32,40}")
    hub.commits[commit], hub.branches["main"] = files_of("model"), commit
    hub.commit(CARD)
    return commit


def test_an_output_of_the_first_format_keeps_its_answers(hub, first_format):
    rows = read_output("out")
    summary, again = run_locally("job.yaml", {"model.name": NAME})
    assert (summary.requests_generated, summary.seconds["index"], again) == (0, 0, rows)

    del hub.commits[first_format]
    shutil.rmtree("../cache")
    Path("out/_state/manifest.pq").unlink()
    assert generated("job.yaml", {"model.name": NAME} | UPDATE) == 0


def test_an_outage_is_not_taken_for_a_changed_model(hub, first_format):
    answer = hub.server.answer
    hub.server.answer = lambda request: request.reply(403) if first_format in request.path else answer(request)
    with pytest.raises(MmpipeError, match=f"Cannot list the files of {NAME} at {first_format}"):
        plan_locally("job.yaml", {"model.name": NAME} | UPDATE)

    hub.server.answer = answer
    del hub.commits[first_format]
    with pytest.raises(ConfigError, match=r"model\.weights was"):
        plan_locally("job.yaml", {"model.name": NAME})


def test_a_cached_model_keeps_its_answers_offline(hub, job, tmp_path, monkeypatch):
    assert generated(job) == 2
    hub.commit(CARD)
    assert generated(job) == 0
    hub.server.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (generated(job), hub.server.requests) == (0, [])
