"""Jobs on several real Ray nodes, which come and go."""

import asyncio
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import ray

from pipeline.engines.vllm.gpu_group import bundles_by_node, fetch_everywhere
from tests.runners.support import ROWS, Run
from tests.support.jobs import wait_for
from tests.support.nodes import head_node
from tests.support.stand_in import StandIn, requests_seen

pytestmark = pytest.mark.ray
POOL = {"encoder.mode": "pool"}
PIXELS = {"encoder.mode": "engine"}


class Spanning(StandIn):
    """It reaches its GPUs as vLLM's launch does, and leaves a file for each node that has one of them."""

    async def start(self):
        def fetch(folder=Path(self.spec.config.args["log"]).parent):
            (folder / f"fetched-{ray.get_runtime_context().get_node_id()}").touch()
            return []

        group = await asyncio.to_thread(fetch_everywhere, self.spec.config.gpus, fetch)
        assert bundles_by_node(group, 2) == [0, 1]
        await super().start()


class WithCore(StandIn):
    """It has a process as vLLM has, and notes if that is still there when it is closed."""

    async def start(self):
        self.core = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        await super().start()

    def close(self):
        time.sleep(0.5)
        if self.core.poll() is None:
            Path(self.args["log"]).with_name("closed").touch()


@pytest.fixture(scope="module")
def head():
    with head_node() as nodes:
        ray.init(nodes.address)
        nodes.cpus = nodes.add(cpus=2)
        yield nodes
        ray.shutdown()


@pytest.fixture
def nodes(head):
    yield head
    for node in head.cluster.worker_nodes - {head.cpus}:
        head.lose(node)
    wait_for(lambda: sum(node["Alive"] for node in ray.nodes()) == 2)


@pytest.fixture
def start(nodes, tmp_path_factory, cheap_model):
    with ExitStack() as stack:

        def start(settings, folder=None):
            run = Run(folder or tmp_path_factory.mktemp("run"), cheap_model, nodes, settings)
            stack.enter_context(run.driver)
            return run

        yield start


@pytest.mark.long
@pytest.mark.parametrize(
    ("gpus", "ranks", "encoders", "engines"),
    [((2, 1, 1), 2, 2, 1), ((8, 1, 1, 1, 1), 2, 1, 4), ((6, 6, 6), 4, 1, 3)],
)
def test_every_engine_gets_its_gpus_on_one_node(nodes, start, gpus, ranks, encoders, engines):
    for count in gpus:
        nodes.add(count)
    run = start(POOL | {"engine.tensor_parallel": ranks, "encoder.replicas": encoders})
    run.wait(lambda: run.loads == engines)
    run.finish()
    assert run.loads == engines


@pytest.mark.long
def test_two_jobs_take_turns_where_only_one_fits(nodes, start):
    nodes.add(3)
    runs = [start(POOL | {"engine.tensor_parallel": 2}) for _ in range(2)]
    first = runs[0].wait(lambda: next((run for run in runs if run.loads), None))
    [second] = [run for run in runs if run is not first]
    second.wait(lambda: "Waiting for 2 GPUs on one node for an engine, and 1 for an encoder" in second.driver.said)
    first.finish()
    second.finish()


def test_a_job_goes_on_with_the_gpu_that_is_left_and_closes_its_engine_there(nodes, start):
    nodes.add(1), nodes.add(1)
    run = start(POOL | {"engine.replicas": 1, "engine.backend": f"{__name__}:WithCore"})
    run.wait(lambda: run.loads)
    nodes.lose(next(node for node in nodes.cluster.worker_nodes if nodes.workers("EngineActor", node)))
    run.finish()
    assert len(requests_seen(run.folder / "seen")) == ROWS
    assert (run.folder / "closed").exists()


@pytest.mark.long
def test_nodes_that_join_bring_more_readers_and_engines(nodes, start, tmp_path):
    nodes.add(1)
    (gate := tmp_path / "readers").mkdir()
    run = start(PIXELS, tmp_path)
    run.wait(lambda: run.loads and any(gate.iterdir()))
    assert len(list(gate.iterdir())) == 1
    nodes.add(cpus=2)
    run.wait(lambda: len(list(gate.iterdir())) == 2)
    gate.rename(tmp_path / "open")
    nodes.add(2)
    run.wait(lambda: run.loads == 3)
    run.finish()
    assert run.loads == 3


@pytest.mark.long
def test_busy_engines_are_joined_by_more(nodes, start):
    nodes.add(2)
    run = start(PIXELS | {"engine.replicas": [1, 2], "engine.queue_mib": 64})
    run.wait(lambda: run.loads == 2)
    run.finish()


@pytest.mark.long
def test_an_engine_that_spans_nodes_moves_to_nodes_that_joined_later(nodes, start):
    first = [nodes.add(1), nodes.add(1)]
    run = start(PIXELS | {"engine.tensor_parallel": 2, "engine.replicas": 1, "engine.backend": f"{__name__}:Spanning"})
    run.wait(lambda: run.loads)
    for node in first:
        nodes.lose(node)
    later = [nodes.add(1), nodes.add(1)]
    run.finish()
    assert {file.name for file in run.folder.glob("fetched-*")} == {f"fetched-{node.node_id}" for node in first + later}


@pytest.mark.long
def test_a_job_whose_last_gpu_is_lost_says_what_it_waited_for(nodes, start):
    node = nodes.add(1)
    run = start(PIXELS | {"run.gpu_wait_seconds": 3})
    run.wait(lambda: run.loads)
    nodes.lose(node)
    run.driver.finish(status=1)
    assert "needs 1 GPU for an engine, which did not become free within run.gpu_wait_seconds" in run.driver.said
