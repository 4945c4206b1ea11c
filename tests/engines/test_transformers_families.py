"""Prepare, tower and transformers engine against the stock model, on tiny random checkpoints."""

import asyncio
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from PIL import Image
from transformers import BatchFeature, InklingFeatureExtractor, InklingImageProcessor

from pipeline.checks.agreement import judge
from pipeline.checks.local_answers import answer_cases, make_prompts
from pipeline.engines import open_engine
from pipeline.engines.transformers.language import LanguageModel
from pipeline.engines.transformers.stock import StockModel
from pipeline.errors import ConfigError
from pipeline.models import open_family
from pipeline.models.pixels import resize_with_pillow
from pipeline.models.qwen3_5.language import Language as QwenLanguage
from tests.engines.behaviour import choices_score_as_their_tokens_do_one_by_one
from tests.engines.support import (
    TOWER,
    assert_agree,
    assert_swaps_show,
    case,
    clip,
    generate_all,
    photo,
    rename_adapter,
    spec_for,
    tiny_family,
    usual_cases,
)
from tests.engines.taps import without_tap
from tests.models.support import FAMILIES
from tests.support.checkpoints import write_adapter

pytestmark = pytest.mark.slow

SPEC = spec_for("transformers")
STOCK = replace(SPEC, embedded=False)
EXACT = 1e-3


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("smolvlm", {}, EXACT),
        ("qwen3_5", {}, EXACT),
        ("qwen3_5", {"text": {"tie_word_embeddings": True}}, EXACT),
        ("qwen3_5", {"moe": True}, EXACT),
        ("qwen3_5", {"moe": True, "experts": "separate"}, EXACT),
        ("qwen3_vl", {"text": {"tie_word_embeddings": True}}, EXACT),
        ("qwen3_vl", {"moe": True}, EXACT),
        ("qwen2_5_vl", {}, EXACT),
        ("qwen2_5_vl", {"resaved": True}, EXACT),
        ("llama4", {}, 0.02),  # the stock processor rounds its pixels to bfloat16
        ("llama4", {"text": {"attention_chunk_size": 32}}, 0.02),
        ("llama4", {"text": {"floor_scale": 16, "attn_scale": 0.5}}, 0.02),
    ],
)
def test_a_padded_batch_matches_the_stock_model(tmp_path, name, options, tolerance):
    family, cases = tiny_family(name, tmp_path, **options), usual_cases()
    ours, stock = answer_cases(family, SPEC, cases), answer_cases(family, STOCK, cases)
    assert_agree(ours, stock, tolerance)
    assert_swaps_show(ours, stock, 0.02)


@pytest.mark.parametrize("name", FAMILIES)
def test_no_tower_is_loaded(tmp_path, name):
    engine = open_engine(tiny_family(name, tmp_path), SPEC)
    asyncio.run(engine.start())
    names = list(engine.language.model.state_dict())
    engine.close()
    assert any("embed_tokens" in name for name in names)
    assert not list(filter(TOWER.search, names))


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3_5", "llama4", "kimi_vl", "inkling"])
def test_choices_branch_from_any_kind_of_cache(tmp_path, name):
    family = tiny_family(name, tmp_path)
    engine = open_engine(family, SPEC)
    asyncio.run(engine.start())
    try:
        asyncio.run(choices_score_as_their_tokens_do_one_by_one(engine, make_prompts(family, SPEC, usual_cases())))
    finally:
        engine.close()


def test_text_positions_on_qwen_fail_the_comparison(tmp_path, monkeypatch):
    family, cases = tiny_family("qwen3_5", tmp_path), usual_cases()
    monkeypatch.setattr(QwenLanguage, "positions", LanguageModel.positions)
    pairs = zip(answer_cases(family, SPEC, cases), answer_cases(family, STOCK, cases), strict=True)
    assert [judge(*pair, 0.02).agrees for pair in pairs] == [not case.media for case in cases]


def test_qwen3_vl_without_any_one_of_its_taps_fails_the_comparison(tmp_path):
    family, cases = tiny_family("qwen3_vl", tmp_path), usual_cases()[:1] * 4
    prompts = [without_tap(family, make_prompts(family, SPEC, cases)[0], tap) for tap in (None, 0, 1, 2)]
    engine = open_engine(family, SPEC)
    asyncio.run(engine.start())
    ours, (stock,) = asyncio.run(generate_all(engine, prompts, cases)), answer_cases(family, STOCK, cases[:1])
    engine.close()
    assert [judge(answer, stock, 0.02).agrees for answer in ours] == [True, False, False, False]


def test_fused_kernels_are_bound_when_installed_and_set_aside_on_a_cpu(tmp_path):
    (tmp_path / "causal_conv1d.py").write_text("def causal_conv1d_fn(**_): raise SystemError('fused')")
    script = """
import sys, pytest
from transformers.models.qwen3_5 import modeling_qwen3_5
from pipeline.checks.local_answers import answer_cases
from tests.engines.behaviour import choices_score_as_their_tokens_do_one_by_one
from tests.engines.support import case, spec_for, tiny_family
with pytest.raises(SystemError, match="fused"):
    modeling_qwen3_5.causal_conv1d_fn()
(answer,) = answer_cases(tiny_family("qwen3_5", sys.argv[1]), spec_for("transformers"), [case("Hello")])
assert len(answer.token_ids) == 8
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    subprocess.run([sys.executable, "-c", script, tmp_path / "model"], env=environment, check=True)


class StockInkling(StockModel):
    """Transformers' towers and language model, on images that are doubled as vLLM doubles them."""

    def inputs(self, case):
        ids, _ = self.family.expand(self.family.encode_chat(case.messages), case.infos)
        inputs = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=int)}
        if images := [media for media in case.media if media.ndim == 3]:
            doubled = [
                resize_with_pillow(image, 2 * image.shape[0], 2 * image.shape[1], Image.LANCZOS) for image in images
            ]
            inputs["pixel_values"] = InklingImageProcessor()(doubled, return_tensors="pt")["pixel_values"]
        if clips := [media for media in case.media if media.ndim == 1]:
            mels = InklingFeatureExtractor()(clips, sampling_rate=16_000, return_tensors="pt")
            distances = mels["input_features"][..., None] - torch.linspace(-7, 2, 16)
            inputs["audio_input_ids"] = distances.abs().argmin(-1)
            inputs["audio_input_ids_mask"] = mels["input_features_mask"]
        return BatchFeature(inputs)


@pytest.mark.parametrize("text", [{}, {"log_scaling_n_floor": 16, "log_scaling_alpha": 0.5}])
def test_inkling_takes_images_and_audio(tmp_path, text):
    family = tiny_family("inkling", tmp_path, text=text)
    low, high, cat = clip(200), clip(3000), photo("chelsea", (60, 40))
    cases = [*usual_cases(), case(low, "Say it."), case(high, "Say it."), case(high, cat, low, "And these?")]
    ours, stock = answer_cases(family, SPEC, cases), list(map(StockInkling(family, STOCK).answer, cases))
    assert_agree(ours, stock, EXACT)
    assert_swaps_show(ours, stock, 0.02)
    assert ours[6].prompt_ids == stock[7].prompt_ids
    assert not judge(ours[6], stock[7], 0.02).agrees


def test_inkling_loads_text_only_and_as_its_publisher_writes_it(tmp_path):
    cases = [case("Only text."), case("And a longer piece of it.")]
    stock = list(map(StockInkling(tiny_family("inkling", tmp_path / "whole"), STOCK).answer, cases))
    for towers in ((), ("image",)):
        folder = tmp_path / str(len(towers))
        family = tiny_family("inkling", folder, towers=towers)
        config = folder / "config.json"
        config.write_text(config.read_text().replace('"moe_intermediate_size"', '"unread"'))
        assert_agree(answer_cases(open_family(family.config), SPEC, cases), stock, EXACT)


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_5", "qwen3_vl", "llama4", "inkling"])
def test_adapters_change_answers_as_in_peft(tmp_path, name):
    family = tiny_family(name, tmp_path / "model")
    adapters = {key: str(write_adapter(tmp_path / "model", tmp_path / key, seed=seed)) for seed, key in enumerate("ab")}
    cases = [replace(usual_cases()[0], adapter=key) for key in ("a", None, "b", "a")]
    reference = (StockInkling if name == "inkling" else StockModel)(family, replace(STOCK, adapters=adapters))
    stock = list(map(reference.answer, cases))
    assert not any(judge(stock[0], other, 0.02).agrees for other in stock[1:3])
    assert_agree(answer_cases(family, replace(SPEC, adapters=adapters), cases), stock, 0.02)

    family = open_family(replace(family.config, lora=adapters["a"]))
    spec = replace(SPEC, adapters={"a": adapters["a"]})
    engine = open_engine(family, spec)

    async def merged():
        await engine.start()
        assert not any("lora" in name for name in engine.language.model.state_dict())
        return await engine.generate(make_prompts(family, spec, cases[:1])[0], cases[0].sampling)

    assert_agree([asyncio.run(merged())], stock[:1], 0.02)
    engine.close()


def test_an_adapter_for_other_modules_is_refused(tmp_path):
    family = tiny_family("qwen3_5", tmp_path / "model")
    adapter = rename_adapter(write_adapter(tmp_path / "model", tmp_path / "adapter"), "language_model.", "")
    with pytest.raises(ConfigError, match="does not fit this model"):
        answer_cases(family, replace(SPEC, adapters={"a": str(adapter)}), [])


def test_missing_weights_are_refused(tmp_path):
    family = tiny_family("smolvlm", tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 3', 1))
    with pytest.raises(ConfigError, match=r"lacks 9 language-model weights, such as .*layers\.2"):
        answer_cases(open_family(family.config), SPEC, [])


@pytest.mark.parametrize(
    ("name", "options"), [("llama4", {"experts": "separate"}), ("smolvlm", {"model_type": "smolvlm"})]
)
def test_the_same_weights_in_another_layout_give_the_same_answers(tmp_path, name, options):
    cases = usual_cases()[:2]
    usual = answer_cases(tiny_family(name, tmp_path / "usual"), SPEC, cases)
    assert_agree(answer_cases(tiny_family(name, tmp_path / "other", **options), SPEC, cases), usual, EXACT)
