"""The plugin models keep vLLM's quantisation and renames, beside a tower that is not quantised."""

from dataclasses import replace

import pytest

from pipeline.engines.agreement import TOLERANCES
from pipeline.engines.trial import answer_cases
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

pytestmark = pytest.mark.vllm


def serve_and_compare(host, source, folder, *recipe):
    """Returns the loaded model's description, once it answers like transformers on the same values."""
    quantize.quantize(source.checkpoint.folder(), folder / "quantized", folder / "rounded", *recipe)
    family = open_family(replace(source.config, name=str(folder / "quantized"), dtype="bfloat16"))
    rounded = open_family(replace(source.config, name=str(folder / "rounded")))
    host.start(family, spec_for("vllm", PROBE))
    ours = split_answers(host, family, usual_cases())
    stock = answer_cases(rounded, spec_for("transformers"), usual_cases())
    assert_agree(ours, stock, TOLERANCES["bfloat16"])
    assert_swaps_show(ours, stock, TOLERANCES["bfloat16"])
    return host.run(describe_model)[0]


def test_int8_qwen_with_layers_ignored_by_their_stored_names(host, tmp_path):
    source = tiny_family("qwen3_5", tmp_path / "source")
    spared = "model.language_model.layers.0.mlp.down_proj"
    modules = rf"(?!{spared})model\.language_model\.layers\.\d\.mlp\.\w+"
    settings = quantize.int8_settings([spared, "lm_head", "re:.*attn.*", "re:.*visual.*"])
    model = serve_and_compare(host, source, tmp_path, modules, quantize.pack_int8, settings)
    methods = [model["methods"][f"language_model.model.layers.{n}.mlp.down_proj"] for n in (0, 1)]
    assert methods == ["UnquantizedLinearMethod", "CompressedTensorsLinearMethod"]


def test_gptq_llama4_with_experts_stored_one_by_one(host, tmp_path):
    source = tiny_family("llama4", tmp_path / "source", experts="separate")
    modules = r"language_model\.model\.layers\.0\.feed_forward\.\w+"
    settings = quantize.GPTQ_SETTINGS | {"dynamic": {r"-:.*self_attn.*": {}, r"-:.*layers\.1\..*": {}}}
    model = serve_and_compare(host, source, tmp_path, modules, quantize.pack_gptq, settings)
    assert "GPTQ" in model["methods"]["language_model.model.layers.0.feed_forward.down_proj"]
