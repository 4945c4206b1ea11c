"""A job under Ray's own autoscaler."""

import pytest

from pipeline.config.nodes import GPU_NODES
from tests.runners.support import Run
from tests.support.nodes import autoscaling

pytestmark = [pytest.mark.ray, pytest.mark.long]


def test_a_cluster_at_zero_grows_until_it_has_all_the_engines_that_fit(tmp_path, cheap_model, monkeypatch):
    monkeypatch.setenv(GPU_NODES, "2x2")
    with autoscaling(tmp_path, {"cpu": ({"CPU": 2}, 1), "gpu": ({"CPU": 0, "GPU": 2}, 2)}) as nodes:
        settings = {"engine.tensor_parallel": 2, "engine.queue_mib": 64}
        run = Run(tmp_path, cheap_model, nodes, settings)
        with run.driver:
            run.wait(lambda: run.loads == 2)
            run.finish()
