"""What is refused before a job has joined Ray, and how long it waits for nodes."""

import itertools
from contextlib import ExitStack
from unittest import mock

import pytest
import ray
from ray._private.utils import check_version_info
from ray.exceptions import AuthenticationError

from pipeline.config.nodes import ROLE_LABEL
from pipeline.errors import ConfigError, MmpipeError
from pipeline.runners import cluster
from pipeline.runners.runner import Runner, SessionRunner


def join():
    with cluster.connected():
        pytest.fail("it joined")


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("it called ray.init"))
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.setattr("os.environ", {})


def test_ray_client_is_refused_by_its_address(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:10001")
    with pytest.raises(ConfigError, match=r"Ray Client.*ray job submit"):
        join()


@pytest.mark.parametrize("runner", [Runner, SessionRunner])
def test_ray_client_is_refused_when_the_caller_has_connected_it(monkeypatch, runner):
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray.util.client.ray, "is_connected", lambda: True)
    with pytest.raises(ConfigError, match="Ray Client"), ExitStack() as stack:
        runner().join(None, None, stack)


def test_another_ray_is_refused(monkeypatch):
    monkeypatch.setattr(ray, "__version__", "2.55.1")
    with pytest.raises(ConfigError, match=f"needs Ray {cluster.RAY_SERIES}, but this is Ray 2.55.1"):
        join()


def test_the_ray_that_is_accepted_is_the_one_that_is_installed_with_mmpipe(pytestconfig):
    major, minor = map(int, cluster.RAY_SERIES.split("."))
    assert f">={major}.{minor},<{major}.{minor + 1}" in (pytestconfig.rootpath / "pyproject.toml").read_text()


def test_a_cluster_of_another_version_is_refused_in_one_line(monkeypatch):
    theirs = {"ray_version": "2.55.1", "python_version": "3.12.1"}
    monkeypatch.setattr(ray, "init", lambda **_: check_version_info(theirs, "node 127.0.0.1"))
    with pytest.raises(ConfigError, match=r"the same Ray and Python\..* Ray: 2.55.1 Python: 3.12.1"):
        join()


@pytest.mark.parametrize("error", [ConnectionError("no\nanswer"), AuthenticationError("no answer")])
def test_a_cluster_that_cannot_be_joined_is_one_line_with_a_way_out(monkeypatch, error):
    monkeypatch.setattr(ray, "init", mock.Mock(side_effect=error))
    with pytest.raises(MmpipeError, match=r"set RAY_ADDRESS .* `local`.* no answer"):
        join()


@pytest.mark.parametrize(("cpus", "role", "words"), [(0, None, "with a CPU"), (2, "engine", "for the encoders")])
def test_a_dataset_waits_for_a_node_only_so_long(monkeypatch, cpus, role, words):
    good = {"Alive": True, "Resources": {"CPU": 2}, "Labels": {}}
    poor = {"Alive": True, "Resources": {"CPU": cpus}, "Labels": {ROLE_LABEL: role}}
    looks, now = iter([poor, poor, good, poor, poor, poor]), [0]
    monkeypatch.setattr(ray, "nodes", lambda: [next(looks), good | {"Alive": False}])
    monkeypatch.setattr(ray, "available_resources", lambda: {"CPU": 2})
    monkeypatch.setattr(cluster.time, "monotonic", lambda: now[0])
    watch = cluster.deadline_for_nodes(25, ["readers", "encoders"])
    with pytest.raises(MmpipeError, match=rf"No node {words} joined within run.gpu_wait_seconds \(25 s\)"):
        for now[0] in itertools.count(10, 10):
            watch({})
    assert now == [60]
