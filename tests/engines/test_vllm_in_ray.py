"""vLLM engines inside Ray actors: ranks, neighbours, sudden deaths and placement groups."""

import os
import signal
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pipeline.checks.agreement import TOLERANCES
from pipeline.checks.local_answers import answer_cases, make_prompts
from pipeline.config.engine import EngineConfig
from pipeline.engines import open_engine
from pipeline.engines.startup import cpu_threads
from pipeline.errors import EngineDeadError
from tests.engines.probe import describe_model
from tests.engines.support import (
    PROBE,
    assert_agree,
    assert_swaps_show,
    engine_processes,
    generate_all,
    spec_for,
    tiny_family,
    usual_cases,
)

pytestmark = [pytest.mark.ray, pytest.mark.vllm]
SPEC = spec_for("vllm", PROBE)
FAKE_GPUS = 2


@ray.remote(num_cpus=0)
class Actor:
    async def start(self, family, spec):
        self.engine = open_engine(family, spec)
        await self.engine.start()

    async def run(self, function, *args):
        return await function(self.engine, *args)

    async def call(self, function, *args):
        return function(*args)

    async def close(self):
        self.engine.close()


@pytest.fixture(scope="module", autouse=True)
def cluster():
    root = str(Path(__file__).parents[2])
    ray.init(
        "local",
        num_cpus=2,
        num_gpus=FAKE_GPUS,
        include_dashboard=False,
        object_store_memory=200 << 20,
        runtime_env={"env_vars": {"PYTHONPATH": root}},
    )
    yield
    ray.shutdown()


@pytest.fixture
def actor():
    with ExitStack() as stack:

        def make(**options):
            made = Actor.options(**options).remote()
            stack.callback(ray.kill, made)
            return made, ray.get(made.call.remote(os.getpid))

        yield make


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_and_expect_no_orphans(pid, count):
    processes = engine_processes(pid)
    assert len(processes) == count
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not any(map(alive, processes)), 20)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    family = tiny_family("llama4", tmp_path_factory.mktemp("llama4"))
    return family, make_prompts(family, SPEC, usual_cases())


@pytest.fixture(scope="module")
def one_rank(cluster, llama):
    """The answers and model of two engines that start at the same moment."""
    family, prompts = llama
    spec = replace(SPEC, config=replace(SPEC.config, replicas=2))
    actors = [Actor.remote() for _ in range(2)]
    ray.get([actor.start.remote(family, spec) for actor in actors])
    answers = ray.get([actor.run.remote(generate_all, prompts, usual_cases()) for actor in actors])
    caches = ray.get([actor.call.remote(os.getenv, "VLLM_CACHE_ROOT") for actor in actors])
    (model,) = ray.get(actors[0].run.remote(describe_model))
    pids = ray.get([actor.call.remote(os.getpid) for actor in actors])
    processes = [process for pid in pids for process in engine_processes(pid)]
    ray.get(actors[0].close.remote())
    ray.kill(actors[1])
    return answers, caches, model, processes


def test_two_engines_start_together_and_leave_nothing(llama, one_rank):
    answers, caches, _, processes = one_rank
    stock = answer_cases(llama[0], spec_for("transformers", embedded=False), usual_cases())
    for ours in answers:
        assert_agree(ours, stock, TOLERANCES["float32"])
    assert len(set(caches)) == len(processes) == 2
    wait_for(lambda: not any(map(alive, processes)), 20)


@pytest.mark.parametrize("setting", ["tensor_parallel", pytest.param("pipeline_parallel", marks=pytest.mark.long)])
def test_two_ranks_give_the_one_rank_answers_and_die_with_their_actor(actor, llama, one_rank, setting):
    (family, prompts), ((expected, _), _, whole, _) = llama, one_rank
    engine, pid = actor()
    ray.get(engine.start.remote(family, replace(SPEC, config=EngineConfig("vllm", args=PROBE, **{setting: 2}))))
    answers = ray.get(engine.run.remote(generate_all, prompts, usual_cases()))
    assert_agree(answers, expected, 1e-3)
    assert_swaps_show(answers, expected, 0.02)

    ranks = [rank["parameters"] for rank in ray.get(engine.run.remote(describe_model))]
    norms = [f"language_model.model.layers.{layer}.input_layernorm.weight" for layer in (0, 1)]
    if setting == "tensor_parallel":
        table = "language_model.model.embed_tokens.weight"
        rows, width = whole["parameters"][table][0]
        assert [rank[table][0] for rank in ranks] == [[rows // 2, width]] * 2
    else:
        assert [[name in rank for name in norms] for rank in ranks] == [[True, False], [False, True]]
    kill_and_expect_no_orphans(pid, count=3)


@pytest.mark.long
def test_an_actor_killed_while_its_engine_starts_leaves_no_orphan(actor, llama):
    engine, pid = actor()
    engine.start.remote(llama[0], SPEC)
    wait_for(lambda: engine_processes(pid), 200)
    time.sleep(1)
    kill_and_expect_no_orphans(pid, count=1)


def test_rays_one_thread_is_not_taken_for_the_users_choice(actor, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for given, expected in (("1", cpu_threads(SPEC)), ("7", 7)):
        made, _ = actor(runtime_env={"env_vars": {"OMP_NUM_THREADS": given}})
        assert ray.get(made.call.remote(cpu_threads, SPEC)) == expected


@pytest.mark.long
def test_an_engine_that_spans_nodes_gives_vllm_its_placement_group(actor, llama):
    """The CPU build has no Ray executor, so this start gets as far as being refused by it."""
    group = ray.util.placement_group([{"GPU": 1}] * FAKE_GPUS)
    engine, _ = actor(scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0))
    config = EngineConfig("vllm", tensor_parallel=FAKE_GPUS)
    with pytest.raises(EngineDeadError, match="cpu does not support ray"):
        ray.get(engine.start.remote(llama[0], replace(SPEC, config=config, spans_nodes=True)))
    ray.util.remove_placement_group(group)
