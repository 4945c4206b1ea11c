import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.config.jobfile import load_job
from pipeline.errors import ConfigError
from pipeline.planning.placement import Cluster, Node, can_start, grown, place


def placed(gpus, settings=None, vllm="gpu", node_gpus=8, can_grow=False, has_tower=True):
    job = load_job({"input": {"uri": "x"}}, settings or {})
    return place(job, Cluster(16, gpus, min(gpus, node_gpus), can_grow, vllm), has_tower)


@pytest.mark.parametrize(
    ("gpus", "vllm", "backend", "device"),
    [
        (0, None, "transformers", "cpu"),
        (0, "gpu", "transformers", "cpu"),
        (0, "cpu", "vllm", "cpu"),
        (1, None, "transformers", "gpu"),
        (1, "cpu", "transformers", "gpu"),
        (1, "gpu", "vllm", "gpu"),
    ],
)
def test_auto_takes_vllm_where_it_can_run(gpus, vllm, backend, device):
    placement = placed(gpus, vllm=vllm)
    assert (placement.backend, placement.device, placement.mode) == (backend, device, "pool")
    assert placement.backend_reason and placement.mode_reason


@pytest.mark.parametrize(
    ("gpus", "settings", "mode", "engines"),
    [
        (2, {}, "engine", 2),
        (8, {}, "pool", 7),
        (2, {"engine.replicas": 1}, "pool", 1),
        (2, {"engine.tensor_parallel": 2}, "engine", 1),
        (3, {"engine.tensor_parallel": 2}, "pool", 1),
        (8, {"engine.tensor_parallel": 2, "engine.replicas": 3}, "pool", 3),
        (8, {"engine.tensor_parallel": 4}, "engine", 2),
        (8, {"engine.tensor_parallel": 4, "encoder.mode": "pool"}, "pool", 1),
        (8, {"engine.replicas": [2, 20]}, "pool", 7),
        (4, {"encoder.replicas": 4, "encoder.gpu_memory": 0.25}, "pool", 3),
    ],
)
def test_both_pools_fit(gpus, settings, mode, engines):
    placement = placed(gpus, settings)
    assert (placement.mode, placement.engines.most) == (mode, engines)
    encoders = placement.encoders.gpus * placement.encoders.least if placement.encoders else 0
    assert placement.engines.gpus * engines + encoders <= gpus


def test_one_gpu_is_shared():
    placement = placed(1)
    assert (placement.engines.memory, placement.encoders.memory) == (0.8, 0.2)
    assert placement.engines.gpus + placement.encoders.gpus <= 1


def test_an_engine_wider_than_a_node_spans_nodes():
    assert placed(16, {"engine.tensor_parallel": 8, "engine.pipeline_parallel": 2}).spans_nodes
    assert not placed(16, {"engine.tensor_parallel": 8}).spans_nodes


def test_a_cluster_that_can_grow_starts_with_one_engine():
    engines = placed(9, can_grow=True).engines
    assert (engines.least, engines.most) == (1, 8)


def test_ranks_run_on_cpus_only_when_the_cpu_build_is_named():
    assert placed(0, {"engine.tensor_parallel": 2, "engine.backend": "vllm"}, vllm="cpu").device == "cpu"
    with pytest.raises(ConfigError, match="asks for 2 GPU"):
        placed(0, {"engine.tensor_parallel": 2}, vllm="cpu")


@pytest.mark.parametrize(
    ("gpus", "settings", "words"),
    [
        (2, {"engine.tensor_parallel": 2, "encoder.mode": "pool"}, r"2 \+ 1 GPUs and the cluster has 2"),
        (4, {"engine.replicas": 3, "engine.args": {"tensor_parallel_size": 2}}, "6 GPUs.*has 4"),
        (1, {"engine.gpu_memory": 0.9, "encoder.gpu_memory": 0.3}, "do not fit"),
        (0, {"encoder.gpu_memory": 0.5}, "has none"),
        (1, {"engine.backend": "transformers", "encoder.mode": "engine"}, "needs vLLM"),
    ],
)
def test_what_cannot_fit_is_refused(gpus, settings, words):
    with pytest.raises(ConfigError, match=words):
        placed(gpus, settings)


def test_a_model_without_our_tower_runs_in_stock_vllm():
    assert placed(8, has_tower=False).mode == "engine"
    with pytest.raises(ConfigError, match="no vision encoder"):
        placed(8, vllm=None, has_tower=False)


def cluster_of(*nodes):
    return replace(
        Cluster.of([Node(*node) if isinstance(node, tuple) else Node(node) for node in nodes], 16), vllm="gpu"
    )


def job_with(changes):
    return load_job({"input": {"uri": "x"}}, changes)


@pytest.mark.parametrize(
    ("nodes", "ranks", "engines"), [((8, 1, 1, 1, 1), 2, 4), ((6, 6, 6), 4, 3), (((4, "engine"), (4, "encoder")), 2, 2)]
)
def test_engines_are_counted_node_by_node(nodes, ranks, engines):
    placement = place(job_with({"engine.tensor_parallel": ranks}), cluster_of(*nodes), True)
    assert (placement.mode, placement.engines.least, placement.engines.most) == ("pool", engines, engines)


def test_a_refusal_says_how_the_gpus_lie():
    job = job_with({"engine.tensor_parallel": 4, "engine.replicas": 4})
    with pytest.raises(ConfigError, match=r"need 16 GPUs .* has 18 \(3 node\(s\) of 6\)"):
        place(job, cluster_of(6, 6, 6), True)


def most_engines(nodes, ranks, encoders):
    """By trying every way to give each encoder a GPU. None if there is no way."""
    for_engines = [index for index, node in enumerate(nodes) if node.role in (None, "engine")]
    for_encoders = [index for index, node in enumerate(nodes) if node.role in (None, "encoder")]
    spans = all(nodes[index].gpus < ranks for index in for_engines)
    counts = []
    for taken in itertools.combinations_with_replacement(for_encoders, encoders):
        if all(taken.count(index) <= nodes[index].gpus for index in taken):
            free = [nodes[index].gpus - taken.count(index) for index in for_engines]
            counts.append(sum(free) // ranks if spans else sum(gpus // ranks for gpus in free))
    return max(counts, default=None)


ROLES = st.sampled_from([None, None, None, "engine", "encoder", "head"])


@pytest.mark.slow
@settings(max_examples=1000, deadline=None, derandomize=True, database=None)
@given(
    nodes=st.lists(st.builds(Node, st.integers(1, 8), ROLES), min_size=1, max_size=5),
    ranks=st.sampled_from([1, 2, 3, 4, 8]),
    replicas=st.none() | st.integers(1, 4),
    encoders=st.integers(1, 3),
    mode=st.sampled_from(["auto", "pool", "engine"]),
)
def test_on_any_cluster_a_job_is_refused_or_gets_what_fits(nodes, ranks, replicas, encoders, mode):
    job = job_with({})
    job = replace(
        job,
        engine=replace(job.engine, tensor_parallel=ranks, replicas=replicas),
        encoder=replace(job.encoder, replicas=encoders, mode=mode),
    )
    cluster, least = replace(Cluster.of(nodes, 16), vllm="gpu"), replicas or 1
    alone, apart = most_engines(nodes, ranks, 0), most_engines(nodes, ranks, encoders) or 0
    can_share = ranks == 1 and any(node.role in (None, "encoder") for node in nodes)
    if alone < least or (mode == "pool" and apart < least and not can_share):
        with pytest.raises(ConfigError, match="the cluster has"):
            place(job, cluster, True)
        return
    placement = place(job, cluster, True)
    room = apart if placement.encoders and not placement.shares_gpu else alone
    assert placement.engines.least == placement.engines.most == (replicas or room) <= room
    assert mode in ("auto", placement.mode) and can_share >= placement.shares_gpu
    assert can_start(job, placement, cluster) and grown(job, placement, cluster) == placement


@pytest.mark.parametrize(("replicas", "pool"), [(None, (7, 7)), (2, (2, 2)), ([1, 5], (1, 5))])
def test_a_pool_grows_with_the_cluster_as_far_as_the_job_allows(replicas, pool):
    job = job_with({"engine.replicas": replicas})
    placement = place(job, cluster_of(4), True)
    larger = grown(job, placement, cluster_of(4, 4))
    assert (larger.engines.least, larger.engines.most) == pool
    assert grown(job, placement, cluster_of(1)) == placement
