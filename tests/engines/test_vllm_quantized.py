"""The plugin models keep vLLM's quantisation and renames, beside a tower that is not quantised."""

from dataclasses import replace

import pytest
import torch

from pipeline.checks.agreement import TOLERANCES
from pipeline.checks.local_answers import answer_cases
from pipeline.errors import EngineDeadError
from pipeline.models import open_family
from tests.engines import quantize
from tests.engines.probe import describe_model
from tests.engines.support import (
    PROBE,
    assert_agree,
    assert_swaps_show,
    spec_for,
    split_answers,
    tiny_family,
    usual_cases,
)

pytestmark = [pytest.mark.vllm, pytest.mark.long]


def serve(host, source, folder, *resolved):
    """The served family, and one with plain weights of the same values."""
    quantize.quantize(source.checkpoint.folder(), folder / "quantized", folder / "rounded", *resolved)
    family = open_family(replace(source.config, name=str(folder / "quantized"), dtype="bfloat16"))
    host.start(family, spec_for("vllm", PROBE))
    return family, open_family(replace(source.config, name=str(folder / "rounded")))


def compare(host, family, rounded, tolerance):
    ours = split_answers(host, family, usual_cases())
    stock = answer_cases(rounded, spec_for("transformers"), usual_cases())
    assert_agree(ours, stock, tolerance)
    assert_swaps_show(ours, stock, tolerance, order=False)


def test_int8_qwen_with_layers_ignored_by_their_stored_names(host, tmp_path):
    source = tiny_family("qwen3_5", tmp_path / "source")
    spared = "model.language_model.layers.0.mlp.down_proj"
    modules = rf"(?!{spared})model\.language_model\.layers\.[01]\.mlp\.\w+"
    settings = quantize.int8_settings([spared, "lm_head", "re:.*attn.*", r"re:.*layers\.[23]\..*", "re:.*visual.*"])
    families = serve(host, source, tmp_path, modules, quantize.pack_int8, settings)
    compare(host, *families, 2 * TOLERANCES["bfloat16"])  # vLLM rounds the activations too
    (model,) = host.run(describe_model)
    methods = [model["methods"][f"language_model.model.layers.{n}.mlp.down_proj"] for n in (0, 1)]
    assert methods == ["UnquantizedLinearMethod", "CompressedTensorsLinearMethod"]


def test_gptq_llama4_with_experts_stored_one_by_one(host, tmp_path):
    source = tiny_family("llama4", tmp_path / "source", experts="separate")
    modules = r"language_model\.model\.layers\.0\.feed_forward\.\w+"
    settings = quantize.GPTQ_SETTINGS | {"dynamic": {r"-:.*self_attn.*": {}, r"-:.*layers\.1\..*": {}}}
    families = serve(host, source, tmp_path, modules, quantize.pack_gptq, settings)
    (model,) = host.run(describe_model)
    assert "GPTQ" in model["methods"]["language_model.model.layers.0.feed_forward.down_proj"]
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        compare(host, *families, TOLERANCES["bfloat16"])
    else:  # the CPU build has no GPTQ kernel for other CPUs
        with pytest.raises(EngineDeadError, match="cpu_gemm_wna16"):
            split_answers(host, families[0], usual_cases())
