"""What a GPU engine is given, for Qwen3.5's published sizes on an H100."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.gpu.inputs import SIZES, text_config
from pipeline.config.jobfile import load_job
from pipeline.config.model import ModelConfig
from pipeline.engines.base import EngineSpec
from pipeline.engines.memory import weight_bytes
from pipeline.engines.vllm import tuning
from pipeline.errors import ConfigError
from pipeline.models import open_family
from pipeline.planning.placement import Cluster, place
from tests.support.checkpoints import write_checkpoint

H100 = 81_559 << 20


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    found = {}
    for size in SIZES:
        folder = write_checkpoint("qwen3_5", tmp_path_factory.mktemp("sized"))
        config = json.loads((folder / "config.json").read_text())
        config["text_config"] |= text_config(size)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "model.safetensors.index.json").unlink()  # it states the tiny weights' size
        found[size] = open_family(ModelConfig(str(folder)))
    return found


@pytest.fixture
def tuned(families, monkeypatch):
    def tuned(size, settings=None, card=H100, cpus=16, **changes):
        monkeypatch.setattr(tuning, "card_bytes", lambda: card)
        family, job = families[size], load_job({"input": {"uri": "x"}}, settings or {})
        placement = place(job, Cluster(cpus, 1, 1, False, "gpu", card), True, weights=weight_bytes(family))
        spec = EngineSpec(job.engine, "vllm", "gpu", True, 8192, 1, 1024, placement.engines.memory)
        return placement, tuning.tuning(family, replace(spec, engines_on_gpu=placement.engines_on_gpu, **changes))

    return tuned


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("size", SIZES)
def test_the_engines_and_the_encoder_fit_on_the_card(tuned, families, size, shares):
    placement, settings = tuned(size, shares_prefixes=shares)
    engines, encoders, family = placement.engines, placement.encoders, families[size]
    assert engines.most * engines.memory + encoders.memory <= 1 and engines.most * engines.gpus + encoders.gpus <= 1
    assert (engines.most + 1) * engines.gpus > 1  # or Ray could put another card's engine here
    # vLLM refuses to start with more sequences than it has states for.
    assert weight_bytes(family) + settings["max_num_seqs"] * family.state_bytes * 4 / 3 < engines.memory * H100
    assert settings["compilation_config"]["cudagraph_capture_sizes"][-1] == settings["max_num_seqs"] >= 32
    assert settings["enable_prefix_caching"] is shares is ("prefix_match_unit" in settings)


@pytest.mark.parametrize(
    ("size", "options", "engines"),
    [
        ("0.8B", {}, 3),
        ("0.8B", {"cpus": 8}, 1),
        ("0.8B", {"card": 24 << 30}, 1),
        ("0.8B", {"card": None}, 1),
        ("0.8B", {"settings": {"engine.args.kv_cache_memory_bytes": 1 << 35}}, 1),
        ("9B", {}, 1),
        ("9B", {"settings": {"engine.per_gpu": 2}}, 2),
    ],
)
def test_a_small_model_gets_several_engines_where_there_is_room(tuned, size, options, engines):
    placement, settings = tuned(size, **options)
    assert placement.engines.least == placement.engines_on_gpu == engines
    assert ("kv_cache_memory_bytes" in settings) is (engines > 1)


def test_defaults_give_way_to_arguments_that_they_would_contradict(tuned):
    given = {"max_num_batched_tokens": 512, "compilation_config": {"max_cudagraph_capture_size": 64}}
    _, settings = tuned("9B", {"engine.args": given}, shares_prefixes=False)
    assert settings["max_num_seqs"] == 512 and "compilation_config" not in settings


def test_fp8_is_the_same_request_as_its_argument():
    short, long = (
        load_job({"input": {"uri": "x"}, "engine": engine}).engine
        for engine in ({"fp8": True}, {"args": {"quantization": "fp8"}})
    )
    assert short.answer_settings == long.answer_settings == {"quantization": "fp8"}
    with pytest.raises(ConfigError, match="keep one"):
        load_job({"input": {"uri": "x"}, "engine": {"fp8": True, "args": {"quantization": "awq"}}})


NORM = """
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm
from pipeline.models.qwen3_5.norm import add_norm

stock = Qwen3_5RMSNorm(80)
stock.weight.data.normal_()
x, residual = torch.randn(2, 5, 3, 160)[..., :80]
normed, total = add_norm(x, residual, stock.weight, stock.eps)
torch.testing.assert_close((normed, total), (stock(x + residual), x + residual))
torch.testing.assert_close(add_norm(x, None, stock.weight, stock.eps), stock(x))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Triton is built only for Linux")
def test_the_fused_norm_is_transformers_norm():
    subprocess.run([sys.executable, "-c", NORM], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
