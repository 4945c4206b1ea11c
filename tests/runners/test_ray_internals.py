"""One test for each private part of Ray that mmpipe uses, so that a Ray which moves one fails by its name."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from ray.data import ActorPoolStrategy, TaskPoolStrategy
from ray.data._internal.cluster_autoscaler.rate_based_cluster_autoscaler import RateBasedClusterAutoscaler

from pipeline.errors import MmpipeError
from pipeline.runners import cluster, dataflow, ray_internals
from tests.runners.support import cpus_of_a_new_dataset
from tests.support.jobs import wait_for

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("local_ray")]


def test_scheduling_every_sets_how_long_the_scheduler_waits(monkeypatch):
    waits, wait = set(), ray.wait

    def record(*arguments, **options):
        if threading.current_thread().name.startswith("StreamingExecutor"):
            waits.add(options.get("timeout"))
        return wait(*arguments, **options)

    monkeypatch.setattr(ray, "wait", record)
    with ray_internals.scheduling_every(0.0123):
        assert list(dataflow.each([-1], abs)) == [1]
    assert 0.0123 in waits
    waits.clear()
    assert list(dataflow.each([-1], abs)) == [1] and 0.0123 not in waits


def test_watching_sees_the_operators_and_can_end_a_dataset():
    def watcher(held):
        if any("on_values" in name for name in held):
            raise LookupError("seen")

    with dataflow.data_context():
        dataset = dataflow.map_blocks(dataflow.from_values([-1]), dataflow.on_values, abs)
    with ray_internals.watching(dataset, watcher), pytest.raises(LookupError, match="seen"):
        list(dataflow.results(dataset))


def test_a_watcher_can_resize_a_dataset_whose_actors_each_have_their_own_options(tmp_path):
    def meet(block, folder):
        """It returns only once two processes are here."""
        (folder / str(os.getpid())).touch()
        while len(list(folder.iterdir())) < 2:
            time.sleep(0.02)
        return block

    class Meeting:
        def __call__(self, block):
            return meet(block, tmp_path / "actors")

    (tmp_path / "tasks").mkdir(), (tmp_path / "actors").mkdir()
    asked = []
    with dataflow.data_context(target_max_block_size=1):
        dataset = dataflow.from_values([1, 2])
    dataset = dataflow.map_blocks(dataset, meet, tmp_path / "tasks", compute=TaskPoolStrategy(size=1))
    one = ActorPoolStrategy(size=1, max_tasks_in_flight_per_actor=1)
    options = {"compute": one, "batch_size": 1, "batch_format": "pyarrow", "num_cpus": 0}
    dataset = ray_internals.map_with_own_options(dataset, Meeting, lambda: asked.append(1) or {}, **options)
    with ray_internals.watching(dataset, lambda _: ray_internals.Sizes(2, 2, 2, 1 << 28)):
        assert sorted(dataflow.results(dataset)) == [1, 2]
    assert len(asked) >= 2


@pytest.mark.parametrize(("busy", "left"), [(True, 1), (False, 2)])
def test_sharing_cpus_holds_beside_an_older_dataset_that_has_asked_for_all(tmp_path, monkeypatch, busy, left):
    def wait(block):
        (tmp_path / "waiting").touch()
        while not (tmp_path / "done").exists():
            time.sleep(0.02)
        return block

    send = RateBasedClusterAutoscaler._send_resource_request
    monkeypatch.setattr(RateBasedClusterAutoscaler, "_send_resource_request", lambda self, _: send(self, [{"CPU": 2}]))
    with dataflow.data_context():
        older = dataflow.map_blocks(dataflow.from_values([0]), wait, num_cpus=0)
    with ThreadPoolExecutor() as pool:
        pool.submit(list, dataflow.results(older, busy=lambda: busy))
        try:
            wait_for((tmp_path / "waiting").exists)
            assert max(cpus_of_a_new_dataset()) == left
        finally:
            (tmp_path / "done").touch()


def test_task_is_retried_only_after_a_worker_died(tmp_path):
    @ray.remote(max_retries=1)
    def die_once():
        if not (tmp_path / "first").exists():
            (tmp_path / "first").write_text(str(ray_internals.task_is_retried()))
            os._exit(1)
        return ray_internals.task_is_retried()

    assert ray.get(die_once.remote()) is True and (tmp_path / "first").read_text() == "False"


def test_autoscaler_groups_are_none_on_a_fixed_cluster():
    assert ray_internals.autoscaler_groups() == []


def test_cpus_of_actors_tells_a_dataset_that_starves_from_one_that_is_busy(monkeypatch):
    def each(seconds):
        token = dataflow.node_wait_seconds.set(0.5)
        try:
            return list(dataflow.each(seconds, time.sleep))
        finally:
            dataflow.node_wait_seconds.reset(token)

    monkeypatch.setattr(cluster, "LOOK_SECONDS", 0.1)
    assert each([2, 2]) == [None, None]
    group = ray.util.placement_group([{"CPU": 1}])
    holder = ray.remote(num_cpus=1)(type("Holder", (), {})).remote()
    try:
        ray.get([group.ready(), holder.__ray_ready__.remote()])
        assert ray_internals.cpus_of_actors() == 1
        with pytest.raises(MmpipeError, match="No node with a CPU that no actor or placement group holds"):
            each([0])
    finally:
        ray.kill(holder)
        ray.util.remove_placement_group(group)
