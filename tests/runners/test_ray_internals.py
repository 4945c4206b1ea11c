"""One test for each private part of Ray that mmpipe uses, so that a Ray which moves one fails by its name."""

import os
import threading

import pytest
import ray

from pipeline.runners import dataflow, ray_internals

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
