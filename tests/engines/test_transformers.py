"""How the transformers engine batches, samples and fails."""

import asyncio
import json
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from pipeline.checks.local_answers import make_prompts
from pipeline.engines import open_engine
from pipeline.errors import EngineDeadError, RowError
from pipeline.records import Sampling
from tests.engines.behaviour import CHECKS
from tests.engines.support import spec_for, tiny_family, usual_cases

SPEC = spec_for("transformers")


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return tiny_family("smolvlm", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def prompts(family):
    return make_prompts(family, SPEC, usual_cases())


@pytest.fixture
def engine(family):
    engine = open_engine(family, SPEC)
    asyncio.run(engine.start())
    yield engine
    engine.close()


def before_each_pass(engine, action):
    engine.language.model.register_forward_pre_hook(
        lambda _, __, inputs: action(inputs["inputs_embeds"].shape), with_kwargs=True
    )


def ask(engine, prompts, samplings):
    async def together():
        return await asyncio.gather(*map(engine.generate, prompts, samplings), return_exceptions=True)

    return asyncio.run(together())


@pytest.mark.parametrize("check", CHECKS)
def test_behaviour(engine, prompts, check):
    asyncio.run(check(engine, prompts))


def test_waiting_calls_share_passes_off_the_loop_and_leave_as_they_end(engine, prompts):
    sizes, entered, queued = [], threading.Event(), threading.Event()

    def hold(shape):
        sizes.append(shape[0])
        entered.set()
        assert queued.wait(60)

    before_each_pass(engine, hold)

    async def scenario():
        first = asyncio.ensure_future(engine.generate(prompts[0], Sampling(1)))
        await asyncio.to_thread(entered.wait)
        rest = asyncio.gather(*map(engine.generate, prompts, map(Sampling, (1, 2, 2, 3, 4, 4))))
        await asyncio.sleep(0)
        queued.set()
        await asyncio.gather(first, rest)

    asyncio.run(scenario())
    assert sizes == [1, 6, 5, 3, 2]


def test_batches_keep_to_their_limits(family, prompts):
    engine = open_engine(family, spec_for("transformers", {"max-num-seqs": 3, "max_num_batched_tokens": 400}))
    asyncio.run(engine.start())
    shapes = []
    before_each_pass(engine, shapes.append)
    ask(engine, prompts * 4, [Sampling(1)] * 24)
    engine.close()
    assert sum(rows for rows, _, _ in shapes) == 24
    assert max(rows for rows, _, _ in shapes) == 3
    assert max(rows * width for rows, width, _ in shapes) <= 400


def test_a_batch_that_runs_out_of_memory_is_halved(engine, prompts):
    samplings = [Sampling(4, temperature=1.0, seed=seed) for seed in range(6)]
    expected = ask(engine, prompts, samplings)
    longest = max(answer.prompt_tokens for answer in expected)

    def allocate(shape):
        if shape[1] == longest or (shape[0] > 1 and shape[1] == 1):
            raise torch.OutOfMemoryError

    before_each_pass(engine, allocate)
    for answer, wanted in zip(ask(engine, prompts, samplings), expected, strict=True):
        assert answer.code == "out_of_memory" if wanted.prompt_tokens == longest else answer == wanted


def test_an_embedding_that_is_not_finite_fails_alone(engine, prompts):
    (media,) = prompts[0].media
    spoilt = replace(prompts[0], media=(replace(media, key="nan", data=np.full_like(media.data, np.nan)),))
    samplings = [Sampling(4, temperature=1.0, seed=0)] * 2
    error, answer = ask(engine, [spoilt, prompts[1]], samplings)
    assert isinstance(error, RowError) and "not finite" in error.message
    assert [answer] == ask(engine, prompts[1:2], samplings)


def test_a_broken_model_is_no_bad_row(engine, prompts):
    before_each_pass(engine, lambda _: 1 / 0)
    for _ in range(2):
        errors = ask(engine, prompts, [Sampling(4)] * 6)
        assert all(isinstance(error, EngineDeadError) and "ZeroDivision" in str(error) for error in errors)


def test_closing_fails_the_calls_in_flight(engine, prompts):
    async def scenario():
        call = asyncio.ensure_future(engine.generate(prompts[0], Sampling(900)))
        await asyncio.sleep(0)
        engine.close()
        with pytest.raises(EngineDeadError):
            await call

    asyncio.run(scenario())


def test_the_checkpoints_sampling_defaults_are_ignored(engine, prompts, tmp_path):
    family = tiny_family("smolvlm", tmp_path)
    path = tmp_path / "generation_config.json"
    wild = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 9.0, "max_new_tokens": 2}
    path.write_text(json.dumps(json.loads(path.read_text()) | wild))
    other = open_engine(family, SPEC)
    asyncio.run(other.start())
    assert ask(other, prompts, [Sampling(16)] * 6) == ask(engine, prompts, [Sampling(16)] * 6)
    other.close()
