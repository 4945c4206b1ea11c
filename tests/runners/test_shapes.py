"""Ray grants all that placement has planned, however the free GPUs lie."""

from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
import ray
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from ray.util.placement_group import placement_group, remove_placement_group

from pipeline.config.jobfile import load_job
from pipeline.errors import ConfigError
from pipeline.planning.placement import Cluster, Node, place
from pipeline.runners.reservation import Reservation
from tests.support.jobs import wait_for
from tests.support.nodes import head_node

pytestmark = [pytest.mark.ray, pytest.mark.long]
ROLES = (None, None, None, "engine", "encoder")
GPUS = 8


@pytest.fixture(scope="module")
def node_ids():
    with head_node() as nodes, ray.init(nodes.address):
        yield [nodes.add(GPUS, role=role).node_id for role in ROLES]


def leave_free(node_ids, free, stack):
    """One cluster stands for many: the rest of each node's GPUs are taken."""
    taken = {node: GPUS - gpus for node, gpus in zip(node_ids, free, strict=True) if gpus < GPUS}
    if taken:
        selectors = [{"ray.io/node-id": node} for node in taken]
        group = placement_group([{"GPU": gpus} for gpus in taken.values()], bundle_label_selector=selectors)
        stack.callback(remove_placement_group, group)
        assert group.wait(30)


@settings(max_examples=100, deadline=None, derandomize=True, database=None, phases=["generate"])
@given(
    free=st.tuples(*[st.integers(0, GPUS)] * len(ROLES)).filter(any),
    ranks=st.sampled_from([1, 2, 3, 4, 8]),
    encoders=st.integers(1, 3),
    mode=st.sampled_from(["auto", "pool", "engine"]),
)
def test_on_any_cluster_every_engine_and_encoder_gets_its_gpus(node_ids, free, ranks, encoders, mode):
    changes = {"engine.tensor_parallel": ranks, "encoder.replicas": encoders, "encoder.mode": mode}
    cluster = replace(Cluster.of(list(map(Node, free, ROLES)), 16), vllm="gpu")
    try:
        placement = place(load_job({"input": {"uri": "x"}}, changes), cluster, True)
    except ConfigError:
        reject()
    with ExitStack() as stack:
        leave_free(node_ids, free, stack)
        held = stack.enter_context(closing(Reservation(placement)))
        wait_for(lambda: held.wait(2), 20)
        actors = [held.for_encoder() for _ in range(encoders) if placement.encoders]
        actors += [held.for_engine() for _ in range(placement.engines.least)]
        assert all(options["scheduling_strategy"].placement_group.wait(10) for options in actors)
