import pytest

from pipeline.config.jobfile import load_job
from pipeline.errors import ConfigError
from pipeline.planning.placement import Cluster, place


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
