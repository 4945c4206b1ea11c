"""The preflight comparison, and the rule by which it judges."""

import asyncio
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from pipeline.checks import local_answers as trial
from pipeline.checks.agreement import judge, reconsider
from pipeline.checks.compare import compare
from pipeline.checks.local_answers import answer_cases, judge_cases, make_prompts
from pipeline.config.engine import EngineConfig
from pipeline.config.input import InputConfig
from pipeline.config.job import Job, TaskConfig
from pipeline.config.model import ModelConfig
from pipeline.engines import open_engine
from pipeline.engines.requests import Traced
from pipeline.engines.transformers.stock import StockModel
from pipeline.errors import ConfigError, MmpipeError
from pipeline.models.smolvlm.family import SmolVLM
from tests.engines.support import case, photo, spec_for, tiny_family
from tests.support.checkpoints import write_checkpoint


def traced(*steps, prompt=(1, 2)):
    """Greedy choices from each step's log-probabilities."""
    return Traced("", tuple(max(step, key=step.get) for step in steps), "length", len(prompt), steps, prompt)


CLEAR, TIED = {7: -0.1, 8: -3.0}, {7: -0.70, 8: -0.71}


@pytest.mark.parametrize(
    ("split", "stock", "agrees", "reason"),
    [
        (traced(CLEAR, TIED), traced(CLEAR, TIED), True, "equal tokens"),
        (traced(CLEAR, TIED, CLEAR), traced(CLEAR, {7: -0.71, 8: -0.70}, {9: 0}), True, "near-tie at token 1"),
        (traced(TIED), traced({7: -3.0, 8: -0.1}), False, "differ by 2.300"),
        (traced(CLEAR), traced({7: -0.2, 8: -3.0}), False, "differ by 0.100"),
        (traced(CLEAR), traced({7: float("nan")}), False, "differ by nan"),
        (traced(CLEAR), traced({9: -0.1}), False, "unlikely"),
        (traced(CLEAR), traced(CLEAR, CLEAR), False, "ends"),
        (traced(CLEAR), traced(CLEAR, prompt=(1, 3)), False, "differ at token 1"),
        (traced(CLEAR), traced(CLEAR, prompt=(1, 2, 3)), False, "differ at token 2"),
    ],
)
def test_only_proven_near_ties_are_forgiven(split, stock, agrees, reason):
    verdict = judge(split, stock, 0.02)
    assert verdict.agrees == agrees
    assert reason in verdict.reason


OURS, THEIRS = traced(CLEAR, {7: -0.2, 8: -2.0, 9: -3.0}), traced(CLEAR, {7: -1.2, 8: -0.5, 9: -3.0})


@pytest.mark.parametrize(
    ("nudged", "forgiven"),
    [
        ([OURS, THEIRS], True),
        ([OURS, OURS], False),
        ([THEIRS, THEIRS], False),
        ([OURS, traced(CLEAR, {7: -1.0, 8: -0.7, 9: -3.0})], False),
        ([OURS, traced(CLEAR, {7: -1.2, 8: -0.5, 9: -2.0})], False),
        ([OURS, traced({6: 0.0}, THEIRS.logprobs[1]), traced(CLEAR)], False),
    ],
    ids=["both", "always ours", "never ours again", "barely in the limit", "another token moved", "parted earlier"],
)
def test_rounding_is_blamed_only_when_it_gives_both_outcomes(nudged, forgiven):
    verdict = reconsider(judge(OURS, THEIRS, 0.3), OURS, THEIRS, nudged, 0.3)
    assert (verdict.agrees, verdict.rounding, verdict.token, verdict.gap) == (forgiven, forgiven, 1, 1.5)


def test_an_expert_that_rounding_switches_is_told_from_another_picture(tmp_path):
    family, spec = tiny_family("llama4", tmp_path, "bfloat16"), spec_for("transformers")
    cat = photo("chelsea", (56, 56))
    one = case(cat, "Describe the photo.", max_tokens=1)
    tie_two_experts(family, one)
    # A stock tower rounds its own way. Take the first such way that switches the expert.
    (prompt,) = make_prompts(family, spec, [one])
    ways = answer_prompts(family, spec, one, [prompt, *(trial._nudge(prompt, "bfloat16", -n) for n in range(1, 33))])
    switched = next(way for way in ways if judge(ways[0], way, 0.3).token is not None)
    (other,) = answer_cases(family, spec, [case(255 - cat, "Describe the photo.", max_tokens=1)])

    (_, rounded), (_, wrong) = judge_cases(family, spec, [one, one], [switched, other])
    assert rounded.agrees and rounded.rounding and "rounding decides" in rounded.reason
    assert not wrong.agrees and wrong.token == 0


def tie_two_experts(family, one):
    """Rewrite the router, so that it rates its two favourites alike at the end of this prompt."""
    stock, seen = StockModel(family, spec_for("transformers")), []
    router = stock.model.language_model.model.layers[1].feed_forward.router
    router.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0][-1].float()))
    stock.answer(one)
    state, weight = seen[0], router.weight.detach().float()
    weight += torch.outer(torch.tensor([2.0, 2.0, -2.0, -2.0]) - weight @ state, state / state.dot(state))
    for path in family.checkpoint.folder().glob("*.safetensors"):
        tensors = {
            name: weight.bfloat16() if "router" in name else own.clone() for name, own in load_file(path).items()
        }
        save_file(tensors, path, {"format": "pt"})


def answer_prompts(family, spec, one, prompts):
    return asyncio.run(trial._serving(open_engine(family, spec), trial._answer, [one] * len(prompts), prompts))


@pytest.fixture
def job(tmp_path):
    (tmp_path / "photos").mkdir()
    for name in ("chelsea", "coffee", "rocket"):
        Image.fromarray(photo(name, (150, 100))).save(tmp_path / "photos" / f"{name}.png")
    (tmp_path / "photos" / "broken.png").write_bytes(b"no picture")
    return Job(
        InputConfig(str(tmp_path / "photos")),
        model=ModelConfig(str(write_checkpoint("smolvlm", tmp_path / "model")), dtype="float32", max_tiles=4),
        engine=EngineConfig("transformers"),
        tasks={
            "caption": TaskConfig("Describe the photo.", max_tokens=6, temperature=1.0),
            "cat": TaskConfig("Is this a cat?", max_tokens=2, choices=("yes", "no")),
        },
    )


@pytest.mark.vllm
@pytest.mark.long
def test_split_and_stock_vllm_agree_on_a_jobs_rows(job):
    comparison = compare(replace(job, engine=EngineConfig("vllm")), rows=3)
    record = json.loads(json.dumps(comparison.as_record()))
    assert comparison.agrees and record["agrees"]
    assert [request["task"] for request in record["requests"]] == ["caption", "cat"] * 2
    assert all(request["split"] == request["stock"] != "" for request in record["requests"])
    assert len(record["skipped"]) == 1
    assert "4 of 4 answers agree with stock vllm in float32" in str(comparison)


class Mirrored(SmolVLM):
    """A family with a fault in its preprocessing. It finds its other modules through its base class."""

    def prepare(self, media, info):
        return super().prepare(media[:, ::-1].copy(), info)

    def load_tower(self, device, dtype):
        return SmolVLM(self.checkpoint, self.config).load_tower(device, dtype)


@pytest.mark.slow
def test_a_fault_in_the_split_path_shows(job, monkeypatch):
    monkeypatch.setattr("pipeline.models._family_class", lambda _: Mirrored)
    comparison = compare(job, rows=0)
    assert not comparison.agrees
    assert not any(pair.verdict.agrees for pair in comparison.pairs if pair.task == "caption")
    assert "DIFFERS" in str(comparison)
    assert comparison.log in str(comparison) and Path(comparison.log).exists()


@pytest.mark.slow
def test_a_side_that_fails_says_why(job, tmp_path):
    config = tmp_path / "model" / "config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 3', 1))
    with pytest.raises(ConfigError, match=r"The split side failed \(see .*\.log\): .* lacks 9 language") as failure:
        compare(job, rows=2)
    log = Path(re.search(r"see (\S+\.log)", str(failure.value))[1]).read_text()
    assert "Traceback" in log and "ConfigError" in log and "language.py" in log


def test_nothing_to_compare_is_never_agreement(job, tmp_path):
    with pytest.raises(MmpipeError, match="no row to compare"):
        compare(job, rows=1)
    for family, message in (("generic", "nothing to compare"), ("kimi_vl", "set engine.backend to vllm")):
        model = ModelConfig(str(write_checkpoint(family, tmp_path / family)))
        with pytest.raises(ConfigError, match=message):
            compare(replace(job, model=model), rows=2)
