"""Reservations on a real Ray node, whose GPUs are only numbers."""

import os
from contextlib import closing
from dataclasses import replace

import pytest
import ray

from pipeline.config.jobfile import load_job
from pipeline.errors import MmpipeError
from pipeline.planning.placement import Cluster, Node, place
from pipeline.runners.cluster import wait_for_worker
from pipeline.runners.reservation import Reservation

pytestmark = pytest.mark.ray


@ray.remote(num_cpus=0)
class Holder:
    def cards(self):
        return os.environ["CUDA_VISIBLE_DEVICES"]


@pytest.fixture(scope="module", autouse=True)
def three_gpus():
    ray.init("local", num_cpus=0, num_gpus=3, include_dashboard=False, object_store_memory=1 << 28)
    yield
    ray.shutdown()


def placed(gpus, settings, weights=0):
    cluster = replace(Cluster.of([Node(gpus)], 64), vllm="gpu", card_bytes=80 << 30)
    return place(load_job({"input": {"uri": "x"}}, settings), cluster, True, weights=weights)


def cards(*options):
    actors = [Holder.options(**each()).remote() for each in options]
    return ray.get([actor.cards.remote() for actor in actors], timeout=60)


@pytest.mark.parametrize("weights", [pytest.param(0, marks=pytest.mark.long), 1 << 30])
def test_engines_and_an_encoder_that_share_a_card_all_get_that_card(weights):
    placement = placed(1, {}, weights)
    assert placement.shares_gpu and (placement.engines.least > 1) == bool(weights)
    with closing(Reservation(placement)) as held:
        assert held.wait(60)
        [card] = set(cards(held.for_encoder, *[held.for_engine] * placement.engines.least))
        assert card.isdigit()


def test_a_job_that_waits_holds_nothing_and_starts_when_the_other_lets_go():
    pair = placed(3, {"engine.replicas": 1})
    with closing(Reservation(pair)) as first:
        assert first.wait(60)
        with closing(Reservation(placed(3, {"engine.replicas": 2}))) as second:
            assert not second.wait(1)
            with closing(Reservation(placed(1, {"encoder.mode": "engine"}))) as small:
                assert small.wait(60)
            first.close()
            assert second.wait(60)
            assert sorted(cards(second.for_encoder, second.for_engine, second.for_engine)) == ["0", "1", "2"]


def test_the_wait_for_a_cpu_has_a_deadline():
    with pytest.raises(MmpipeError, match=r"No CPU became free within run.gpu_wait_seconds \(0.2 s\)"):
        wait_for_worker(0.2)
