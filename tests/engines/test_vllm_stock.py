"""`encoder.mode: engine`: decoded media go to stock vLLM, under our keys and our size settings."""

from dataclasses import replace

import pytest

from pipeline.checks.agreement import TOLERANCES
from pipeline.checks.local_answers import answer_cases, make_prompts
from pipeline.errors import RowError
from pipeline.records import Prompt, Sampling
from tests.engines.probe import describe_model
from tests.engines.support import (
    PROBE,
    TOWER,
    assert_agree,
    assert_swaps_show,
    case,
    generate_all,
    in_float32,
    photo,
    spec_for,
    tiny_family,
    usual_cases,
)
from tests.engines.videos import video_cases

pytestmark = pytest.mark.vllm
SPEC = spec_for("vllm", PROBE, embedded=False)


def stock_answers(host, family, cases):
    host.start(family, replace(SPEC, stock_video=family.pairs_frames))
    (model,) = host.run(describe_model)
    assert model["module"].startswith("vllm.")
    assert list(filter(TOWER.search, model["parameters"]))
    return host.run(generate_all, make_prompts(family, SPEC, cases), cases)


@pytest.mark.parametrize(
    ("name", "dtype", "settings", "marker"),
    [
        ("qwen3_5", "bfloat16", {"min_pixels": 12_288, "max_pixels": 16_384}, "<|image_pad|>"),
        ("qwen3_vl", "float32", {}, "<|image_pad|>"),
        ("qwen2_5_vl", "float32", {"min_pixels": 12_288, "max_pixels": 16_384}, "<|image_pad|>"),
        ("llama4", "float32", {"max_tiles": 2}, "<|image|>"),
    ],
)
@pytest.mark.long
def test_size_settings_hold_and_text_stays_text(host, tmp_path, name, dtype, settings, marker):
    family = tiny_family(name, tmp_path, dtype, settings)
    small, thin = photo("chelsea", (40, 30)), photo("coffee", (2000, 5))
    cases = [*usual_cases(), case(marker, small, marker), case(thin, "Describe it.")]
    split = answer_cases(in_float32(family), spec_for("transformers"), cases)
    stock = stock_answers(host, family, cases)
    assert_agree(split, stock, TOLERANCES[dtype])
    assert_swaps_show(split, stock, TOLERANCES[dtype])
    if family.pairs_frames:
        clips = video_cases()
        ours = host.run(generate_all, make_prompts(family, SPEC, clips), clips)
        reference = answer_cases(in_float32(family), spec_for("transformers", embedded=False), clips)
        assert_agree(ours, reference, TOLERANCES[dtype])
        assert_swaps_show(ours, reference, TOLERANCES[dtype], order=dtype == "float32")


def test_a_model_without_a_family_of_ours(host, tmp_path):
    family, cases = tiny_family("generic", tmp_path), usual_cases()
    ours = stock_answers(host, family, cases)
    reference = answer_cases(family, spec_for("transformers", embedded=False), cases)
    assert_agree(ours, reference, 0.02)
    assert_swaps_show(ours, reference, 0.02)

    # Our key is the media id: vLLM trusts it over the pixels.
    first, second = make_prompts(family, SPEC, cases[:2])
    disguised = replace(second, media=(replace(second.media[0], key=first.media[0].key),))
    assert host.run(generate_all, [disguised], cases[:1])[0].token_ids == ours[0].token_ids != ours[1].token_ids

    # Only vLLM knows that this overflows, and it finds out after marking the picture as sent.
    fresh = replace(first, media=(replace(first.media[0], key="fresh"),))
    padded = replace(fresh, token_ids=(5,) * (SPEC.context_length - len(fresh.token_ids) - 1) + fresh.token_ids)
    for prompt in (padded, Prompt((5,) * 2000)):
        with pytest.raises(RowError) as refusal:
            host.run(lambda engine, prompt: engine.generate(prompt, Sampling(4)), prompt)
        assert refusal.value.code == "prompt_too_long"
    assert host.run(generate_all, [fresh], cases[:1])[0].token_ids == ours[0].token_ids
