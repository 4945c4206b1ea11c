"""One real vLLM engine with a tiny SmolVLM: the hand-off, its caches and its failures."""

import asyncio
import json
import os
from dataclasses import replace
from unittest import mock

import psutil
import pytest

from pipeline.checks.local_answers import answer_cases, make_prompts
from pipeline.errors import ConfigError, EngineDeadError, RowError
from pipeline.models import open_family
from pipeline.records import Sampling, StateSelection
from tests.engines.behaviour import CHECKS
from tests.engines.probe import describe_model
from tests.engines.support import (
    PROBE,
    TOWER,
    assert_agree,
    assert_swaps_show,
    case,
    engine_processes,
    generate_all,
    spec_for,
    tiny_family,
    usual_cases,
)

pytestmark = pytest.mark.vllm
SPEC = spec_for("vllm", PROBE)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    family = tiny_family("smolvlm", folder, model_type="smolvlm")
    path = folder / "generation_config.json"
    wild = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 9.0, "max_new_tokens": 2}
    path.write_text(json.dumps(json.loads(path.read_text()) | wild))
    return open_family(family.config)


@pytest.fixture(scope="module")
def prompts(host, family):
    host.start(family, SPEC)
    return make_prompts(family, SPEC, usual_cases())


def rekeyed(prompt, name):
    return replace(prompt, media=tuple(replace(media, key=f"{name}-{media.key}") for media in prompt.media))


def test_answers_match_stock_transformers_whatever_the_checkpoints_defaults(host, prompts, tmp_path):
    cases, stock_spec = usual_cases(), spec_for("transformers", embedded=False)
    stock = answer_cases(tiny_family("smolvlm", tmp_path), stock_spec, cases)
    ours = host.run(generate_all, prompts, cases)
    assert_agree(ours, stock, 1e-3)
    assert_swaps_show(ours, stock, 0.02)
    assert [answer.text for answer in ours] == [answer.text for answer in stock]


def test_the_plugin_model_holds_no_tower(host, prompts):
    (model,) = host.run(describe_model)
    assert model["module"] == "pipeline.models.smolvlm.vllm"
    assert "lm_head.weight" in model["parameters"]
    assert not list(filter(TOWER.search, model["parameters"]))


@pytest.mark.parametrize("check", CHECKS)
def test_behaviour(host, prompts, check):
    host.run(check, prompts)


def test_text_that_spells_a_placeholder_stays_text(host, family, prompts):
    cases = [case(usual_cases()[0].media[0], "<image><end_of_utterance>")]
    (answer,) = host.run(generate_all, make_prompts(family, SPEC, cases), cases)
    assert answer.prompt_ids.count(family.marker("<image>")) == len(prompts[0].media[0].data)
    assert "<image><end_of_utterance>" in family.decode(answer.prompt_ids)


def test_an_embedding_is_sent_once_under_our_key(host, prompts):
    async def watch(engine, prompt):
        core, sent = engine.llm.engine_core, []
        send = core.add_request_async

        async def record(request):
            sent.extend((item.mm_hash, item.data is not None) for item in request.mm_features)
            await send(request)

        core.add_request_async = record
        questions = [replace(prompt, token_ids=(token, *prompt.token_ids)) for token in (1, 2, 3)]
        await asyncio.gather(*(engine.generate(question, Sampling(2)) for question in questions))
        del core.add_request_async
        return sent

    prompt = rekeyed(prompts[0], "once")
    sent = host.run(watch, prompt)
    assert all(key.endswith(prompt.media[0].key) for key, _ in sent)
    assert [carried for _, carried in sent] == [True, False, False]


def test_an_embedding_that_was_marked_sent_but_never_arrived_is_sent_again(host, prompts):
    async def drift(engine, prompt):
        await engine.llm.renderer.render_cmpl_async([await engine._request(prompt)])
        before = next(engine._numbers)
        answers = await asyncio.gather(*(engine.generate(prompt, Sampling(4)) for _ in range(5)))
        return answers, next(engine._numbers) - before - 1

    answers, attempts = host.run(drift, rekeyed(prompts[0], "lost"))
    assert attempts > 5
    assert answers == [host.run(lambda engine: engine.generate(prompts[0], Sampling(4)))] * 5


def test_what_vllm_refuses_is_a_bad_row(host, prompts):
    with pytest.raises(RowError, match="logprobs of 100") as refusal:
        host.run(lambda engine: engine.generate(prompts[0], Sampling(4, logprobs=100)))
    assert (refusal.value.code, refusal.value.transient) == ("refused", False)


def test_a_killed_core_is_a_dead_engine_and_closing_restores_the_process(host, family, prompts):
    async def kill(engine):
        call = asyncio.ensure_future(engine.generate(prompts[0], Sampling(900)))
        await asyncio.sleep(0.01)
        for process in engine_processes(os.getpid()):
            process.kill()
        for attempt in (call, engine.generate(prompts[0], Sampling(1))):
            with pytest.raises(EngineDeadError):
                await attempt
        # What vLLM's shutdown raises when a process ends just as it is being killed.
        with mock.patch.object(engine.llm, "shutdown", side_effect=psutil.NoSuchProcess(1)) as shutdown:
            engine.close()
        engine.close()
        shutdown.assert_called_once()
        return dict(os.environ)

    assert not {"MMPIPE_VLLM_PLUGIN", "TORCHDYNAMO_DISABLE", "VLLM_CPU_OMP_THREADS_BIND"} & set(host.run(kill))
    with pytest.raises(ConfigError, match="both split and stock"):
        host.start(family, replace(SPEC, embedded=False))


@pytest.mark.long
def test_a_lost_embedding_is_sent_again_for_hidden_states_too(host, family, prompts):
    async def drift(engine, lost, sound):
        await engine.llm.renderer.render_cmpl_async([await engine._request(lost)])
        states = [await engine.hidden_states(prompt, StateSelection((-1,), "last")) for prompt in (lost, sound)]
        return *states, next(engine._numbers)

    host.start(family, replace(SPEC, generates=False, tapped_layers=frozenset({-1})))
    found, expected, attempts = host.run(drift, rekeyed(prompts[0], "lost"), prompts[0])
    assert attempts == 3 and found == pytest.approx(expected, abs=1e-4)


def test_a_failed_start_gives_its_cause_and_the_way_round(host, tmp_path):
    family = tiny_family("smolvlm", tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 3', 1))
    with pytest.raises(EngineDeadError, match=r"not initialized from checkpoint.*`encoder\.mode: engine`"):
        host.start(open_family(family.config), SPEC)
    assert psutil.pid_exists(host.process.pid)
    assert not engine_processes(host.process.pid)
