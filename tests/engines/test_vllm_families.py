"""Each family's plugin model in real vLLM, on tiny random checkpoints."""

import asyncio
from dataclasses import replace
from os.path import commonprefix

import pytest

from pipeline.checks.agreement import TOLERANCES, judge
from pipeline.checks.compare import answer_apart
from pipeline.checks.local_answers import answer_cases, make_prompts
from pipeline.errors import ConfigError
from pipeline.models import open_family
from pipeline.records import Prompt, Sampling
from tests.engines.support import (
    PROBE,
    assert_agree,
    assert_swaps_show,
    case,
    generate_all,
    in_float32,
    photo,
    rename_adapter,
    spec_for,
    split_answers,
    tiny_family,
    usual_cases,
)
from tests.engines.taps import without_tap
from tests.engines.videos import video_cases
from tests.support.checkpoints import write_adapter

pytestmark = pytest.mark.vllm
SPEC = spec_for("vllm", PROBE)
STOCK = spec_for("transformers", embedded=False)
BF16 = TOLERANCES["bfloat16"]  # vLLM's linear attention has no other dtype on a CPU


class TestQwen:
    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, host, tmp_path_factory):
        folder = tmp_path_factory.mktemp("qwen")
        family = tiny_family("qwen3_5", folder / "model", "bfloat16")
        options = {"all": {}, "linear": {"targets": ("in_proj_qkv", "in_proj_z", "out_proj"), "rank": 24}}
        adapters = {
            name: str(write_adapter(folder / "model", folder / name, **given)) for name, given in options.items()
        }
        spec = replace(SPEC, adapters=adapters, context_length=2048, max_media_tokens=1024)
        host.start(family, spec)
        return family, spec

    def test_answers_match_stock(self, host, served):
        family, _ = served
        ours, stock = split_answers(host, family, usual_cases()), answer_cases(in_float32(family), STOCK, usual_cases())
        assert_agree(ours, stock, BF16)
        assert_swaps_show(ours, stock, BF16)

    def test_clips_match_stock(self, host, served):
        family, _ = served
        ours, stock = split_answers(host, family, video_cases()), answer_cases(in_float32(family), STOCK, video_cases())
        assert_agree(ours, stock, BF16)
        assert_swaps_show(ours, stock, BF16, order=False)

    def test_answers_and_positions_survive_a_primed_prefix_that_covers_the_image(self, host, served):
        family, spec = served
        wide, lead = photo("coffee", (1024, 256)), "This is the photo. " * 8
        cases = [case(wide, lead + question) for question in ("Describe it.", "Is this a cat?")]
        prompts = make_prompts(family, spec, cases)
        unshared = host.run(generate_all, prompts, cases)
        shared = len(commonprefix([prompt.token_ids for prompt in prompts]))
        host.run(lambda engine, prefix: engine.prime(prefix), prompts[0].start(shared))
        ours = host.run(generate_all, prompts, cases)
        image_end = ours[1].prompt_ids.index(family.marker("<|vision_end|>"))
        assert unshared[1].cached_tokens == 0 < image_end <= ours[1].cached_tokens
        assert_agree(ours, unshared, 0.1)  # a block that is copied in part moves them by 0.2 or more
        stock = answer_cases(in_float32(family), STOCK, cases)
        assert_agree(ours, stock, BF16)

        # The control: the same rows, placed as if the picture stood upright.
        (media,) = prompts[1].media
        upright = replace(media, key="upright", info=replace(media.info, width=256, height=1024))
        (wrong,) = host.run(generate_all, [replace(prompts[1], media=(upright,))], cases[1:])
        assert wrong.prompt_ids == stock[1].prompt_ids
        assert not judge(wrong, stock[1], BF16).agrees

    def test_a_request_passes_the_primers_that_wait(self, host, served):
        async def ended_before_it(engine):
            prefixes = [Prompt((10 + number, *range(10, 50))) for number in range(150)]
            primers = [asyncio.create_task(engine.prime(prefix)) for prefix in prefixes]
            await asyncio.create_task(engine.score(Prompt((1, 2, 3)), [1]))
            ended = sum(primer.done() for primer in primers)
            await asyncio.gather(*primers)
            return ended

        assert host.run(ended_before_it) < 75  # in strict order, all but its own batch

    def test_a_repeated_primer_passes_the_requests_that_wait(self, host, served):
        async def ended_before_it(engine):
            prompts = [Prompt((10 + number, *range(10, 50))) for number in range(200)]
            requests = [asyncio.create_task(engine.generate(prompt, Sampling(max_tokens=16))) for prompt in prompts]
            await asyncio.create_task(engine.prime(Prompt(tuple(range(10, 50))), again=True))
            ended = sum(request.done() for request in requests)
            await asyncio.gather(*requests)
            return ended

        assert host.run(ended_before_it) < 100  # in strict order, all but its own batch

    def test_each_request_gets_its_own_adapter_as_in_peft(self, host, served):
        family, spec = served
        cases = [replace(usual_cases()[0], adapter=name) for name in ("all", None, "linear")]
        ours = split_answers(host, family, cases)
        peft = answer_cases(in_float32(family), replace(STOCK, adapters=spec.adapters), cases)
        assert_agree(ours, peft, BF16)
        assert not any(judge(ours[number], peft[1], BF16).agrees for number in (0, 2))


@pytest.mark.long
def test_an_adapter_that_vllm_would_ignore_is_refused(host, tmp_path):
    family = tiny_family("qwen3_5", tmp_path / "model", "bfloat16")
    adapter = rename_adapter(write_adapter(tmp_path / "model", tmp_path / "adapter"), "language_model.", "")
    with pytest.raises(ConfigError, match="changes nothing"):
        host.start(family, replace(SPEC, adapters={"text": str(adapter)}))


@pytest.mark.long
def test_qwen_with_experts(host, tmp_path):
    # Every expert is weighed in, or bfloat16's rounding would choose others on other CPUs.
    family = tiny_family("qwen3_5", tmp_path, "bfloat16", moe=True, text={"num_experts_per_tok": 4})
    host.start(family, SPEC)
    ours, stock = split_answers(host, family, usual_cases()), answer_cases(in_float32(family), STOCK, usual_cases())
    assert_agree(ours, stock, BF16)
    assert_swaps_show(ours, stock, BF16, order=False)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_vl", {}),
        pytest.param("qwen3_vl", {"moe": True}, marks=pytest.mark.long),
        pytest.param("qwen2_5_vl", {}, marks=pytest.mark.long),
    ],
)
def test_qwen_vl_matches_stock_although_each_image_spans_several_steps(host, tmp_path, name, options):
    family = tiny_family(name, tmp_path, **options)
    host.start(family, spec_for("vllm", PROBE | {"max_num_batched_tokens": 48}))
    for cases in [video_cases()] * family.pairs_frames + [usual_cases()]:
        ours, stock = split_answers(host, family, cases), answer_cases(family, STOCK, cases)
        assert_agree(ours, stock, 0.02)
        assert_swaps_show(ours, stock, 0.02)
    if name == "qwen3_vl":
        (prompt,) = make_prompts(family, SPEC, cases[:1])
        wrong = host.run(generate_all, [without_tap(family, prompt, tap) for tap in range(3)], cases[:1] * 3)
        assert not any(judge(answer, stock[0], 0.02).agrees for answer in wrong)


def test_llama4_with_temperature_tuning_in_a_short_context(host, tmp_path):
    family = tiny_family("llama4", tmp_path, text={"floor_scale": 16, "attn_scale": 0.5})
    host.start(family, SPEC)
    ours, stock = split_answers(host, family, usual_cases()), answer_cases(family, STOCK, usual_cases())
    assert_agree(ours, stock, 0.02)
    assert_swaps_show(ours, stock, 0.02)


@pytest.mark.long
def test_kimi_on_both_engines_matches_stock_vllm(host, tmp_path):
    family, cases = tiny_family("kimi_vl", tmp_path), usual_cases()
    host.start(family, SPEC)
    on_vllm = split_answers(host, family, cases)
    host.stop()
    trusting = open_family(replace(family.config, trust_remote_code=True))  # for its processor
    stock = answer_apart(trusting, spec_for("vllm", embedded=False), cases)
    for ours in (on_vllm, answer_cases(family, spec_for("transformers"), cases)):
        assert_agree(ours, stock, 0.02)
        assert_swaps_show(ours, stock, 0.02)
