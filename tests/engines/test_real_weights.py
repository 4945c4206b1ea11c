"""SmolVLM-256M on real photos: the split path against plain vLLM and plain transformers."""

import asyncio
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest

from pipeline.checks.agreement import TOLERANCES, judge
from pipeline.checks.local_answers import answer_cases, make_prompts
from pipeline.config.model import ModelConfig
from pipeline.engines import open_engine
from pipeline.engines.requests import Traced
from pipeline.models import open_family
from tests.engines import plain_vllm
from tests.engines.probe import describe_model
from tests.engines.support import PROBE, TOWER, assert_agree, case, generate_all, photo, spec_for

pytestmark = pytest.mark.weights
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOLERANCE = TOLERANCES["float32"]
PROCESSOR = {1: {"do_image_splitting": False}, 4: {"size": {"longest_edge": 1024}}}


@pytest.fixture(scope="module")
def runs():
    """For each tile limit, the family and its cases."""
    cat, cup, person = photo("chelsea"), photo("coffee"), photo("astronaut")
    ask, both = "What is in this photo?", "What is in the first photo?"
    cases = {
        1: [case(cat, ask), case(cup, ask), case(cat, cup, both), case(cup, cat, both)],
        4: [case(person, photo("rocket")[:200], both)],  # two rows of tiles, then one
    }
    return {
        tiles: (
            open_family(ModelConfig(MODEL, dtype="float32", max_tiles=tiles)),
            [replace(one, max_tokens=16) for one in asked],
        )
        for tiles, asked in cases.items()
    }


@pytest.fixture(scope="module")
def prompts(runs):
    return {tiles: make_prompts(family, spec_for("vllm"), cases) for tiles, (family, cases) in runs.items()}


async def answer_runs(engine, runs, prompts):
    answers = []
    for tiles, (family, cases) in runs.items():
        engine.family = family  # the tile limit changes layouts only, so one start serves both
        answers += await generate_all(engine, prompts[tiles], cases)
    return answers


def check(ours, stock):
    verdicts = assert_agree(ours, stock, TOLERANCE)
    print(*verdicts, *(answer.text for answer in ours), sep="\n")
    assert "cat" in ours[0].text.lower() and "coffee" in ours[1].text.lower()
    assert ours[4].prompt_tokens > (5 + 3) * 64
    assert all(a.text == b.text.strip() for a, b in zip(ours, stock, strict=True) if a.token_ids == b.token_ids)
    for first, second in ((0, 1), (2, 3)):
        assert ours[first].prompt_ids == stock[second].prompt_ids
        assert not judge(ours[first], stock[second], TOLERANCE).agrees


@pytest.mark.vllm
def test_the_split_path_agrees_with_plain_vllm(host, runs, prompts, tmp_path):
    host.start(runs[1][0], spec_for("vllm", PROBE))
    assert not list(filter(TOWER.search, host.run(describe_model)[0]["parameters"]))
    ours = host.run(answer_runs, runs, prompts)
    host.stop()

    exchange = tmp_path / "exchange"
    requests = [
        (one.messages, one.media, PROCESSOR[tiles], one.max_tokens)
        for tiles, (_, cases) in runs.items()
        for one in cases
    ]
    exchange.write_bytes(pickle.dumps((str(runs[1][0].checkpoint.folder()), requests)))
    subprocess.run([sys.executable, "-P", plain_vllm.__file__, exchange], check=True)
    check(ours, [Traced(*fields) for fields in pickle.loads(exchange.read_bytes())])


@pytest.mark.long
def test_the_transformers_engine_agrees_with_plain_transformers(runs, prompts):
    engine = open_engine(runs[1][0], spec_for("transformers"))
    asyncio.run(engine.start())
    ours = asyncio.run(answer_runs(engine, runs, prompts))
    engine.close()
    plain = spec_for("transformers", embedded=False)
    check(ours, [answer for family, cases in runs.values() for answer in answer_cases(family, plain, cases)])
