"""What every engine must do. Each check is awaited beside a running engine with a tiny SmolVLM."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from pipeline.engines import Engine
from pipeline.errors import RowError
from pipeline.records import SLOT, Prompt, Sampling


async def neighbours_do_not_change_an_answer(engine, prompts):
    samplings = [Sampling(3 + 2 * number) for number in range(len(prompts))]
    together = await asyncio.gather(*map(engine.generate, prompts, samplings))
    assert together == [await engine.generate(*pair) for pair in zip(prompts, samplings, strict=True)]
    assert [len(answer.token_ids) for answer in together] == [sampling.max_tokens for sampling in samplings]
    assert {answer.finish_reason for answer in together} == {"length"}


async def a_stop_string_cuts_the_text_and_ends_the_request(engine, prompts):
    whole = await engine.generate(prompts[0], Sampling(24))
    texts = [engine.family.decode(whole.token_ids[:end]) for end in range(25)]
    # It straddles two tokens, and first appears there.
    end = next(
        end
        for end in range(4, 24)
        if (stop := texts[end + 1][len(texts[end]) - 1 : len(texts[end]) + 1]).isascii()
        and len(stop) == 2
        and stop not in texts[end]
    )
    stop = texts[end + 1][len(texts[end]) - 1 :][:2]
    cut = await engine.generate(prompts[0], Sampling(24, stop=("never written", stop)))
    assert (cut.text, cut.finish_reason) == (texts[end][:-1].strip(), "stop")
    assert cut.token_ids == whole.token_ids[: end + 1]


async def a_stop_token_ends_the_answer(engine, prompts):
    whole = await engine.generate(prompts[0], Sampling(6))
    usual, engine.family.stop_token_ids = engine.family.stop_token_ids, (whole.token_ids[3],)
    try:
        cut = await engine.generate(prompts[0], Sampling(6))
    finally:
        engine.family.stop_token_ids = usual
    assert (cut.token_ids, cut.finish_reason) == (whole.token_ids[:4], "stop")
    assert cut.text == engine.family.decode(whole.token_ids[:3]).strip()


async def samples_follow_their_seed(engine, prompts):
    samplings = [Sampling(8, temperature=1.0, seed=seed) for seed in (1, 2, 1, 2**64 - 1)]
    together = await asyncio.gather(*(engine.generate(prompts[0], sampling) for sampling in samplings))
    assert together[0] == together[2] == await engine.generate(prompts[0], samplings[0])
    assert len({answer.token_ids for answer in together}) == 3
    greedy = await engine.generate(prompts[0], Sampling(8))
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}):
        assert await engine.generate(prompts[0], replace(samplings[0], **narrow)) == greedy


async def samples_follow_the_models_distribution(engine, prompts):
    (ratings,) = (await engine.generate(prompts[-1], Sampling(1, logprobs=3))).logprobs
    expected = (torch.tensor(list(ratings.values())) / 0.5).softmax(0)
    draws = await asyncio.gather(
        *(engine.generate(prompts[-1], Sampling(1, 0.5, top_k=3, seed=seed)) for seed in range(300))
    )
    shares = [sum(draw.token_ids == (token,) for draw in draws) / 300 for token in ratings]
    assert sum(shares) == pytest.approx(1)
    assert shares == pytest.approx(expected.tolist(), abs=0.08)


async def a_penalty_weighs_on_the_tokens_already_seen(engine, prompts):
    start, answer = tuple(range(5, 400)), []
    for _ in range(6):
        # Log-probabilities lose the logits' sign, so the penalty is large enough to rule every seen token out.
        scores = await engine.score(Prompt((*start, *answer)), range(engine.family.vocab_size))
        answer.append(next(int(token) for token in np.argsort(scores)[::-1] if token not in (*start, *answer)))
    greedy, narrow, plain = await asyncio.gather(
        engine.generate(Prompt(start), Sampling(6, repetition_penalty=100.0)),
        engine.generate(Prompt(start), Sampling(6, 1.0, top_k=1, seed=1, repetition_penalty=100.0)),
        engine.generate(Prompt(start), Sampling(6)),
    )
    assert greedy.token_ids == narrow.token_ids == tuple(answer) != plain.token_ids


async def scores_are_the_next_tokens_log_probabilities(engine, prompts):
    (ratings,) = (await engine.generate(prompts[0], Sampling(1, logprobs=5))).logprobs
    every, some, _ = await asyncio.gather(
        engine.score(prompts[0], range(engine.family.vocab_size)),
        engine.score(prompts[0], [0, *ratings, 0]),
        engine.generate(prompts[1], Sampling(4)),
    )
    assert np.exp(every).sum() == pytest.approx(1, abs=1e-3)
    assert some == pytest.approx([every[0], *ratings.values(), every[0]], abs=1e-3)


async def choices_score_as_their_tokens_do_one_by_one(engine, prompts):
    # Branches at several depths, a token that recurs, and more followers than vLLM reports at once.
    choices = [(5,), (6, 7), (6, 8, 9), (6, 8, 10, 11, 10, 12), (13, 13, 13), (14, 15, 16)]
    wide = [(17, token) for token in range(20, 160)] + [(18, token, 5) for token in range(20, 32)]
    alone = await engine.generate(prompts[1], Sampling(8))
    narrow, both, beside = await asyncio.gather(
        engine.score_choices(prompts[0], choices),
        engine.score_choices(prompts[4], choices + wide),
        engine.generate(prompts[1], Sampling(8)),
    )
    assert beside == alone
    assert narrow == pytest.approx(await Engine.score_choices(engine, prompts[0], choices), abs=2e-3)
    assert both == pytest.approx(await Engine.score_choices(engine, prompts[4], choices + wide), abs=2e-3)


async def watched_tokens_are_reported_at_each_step_whatever_the_sampling(engine, prompts):
    sampling = Sampling(3, temperature=2.0, seed=1, repetition_penalty=1.5)
    bare, watching, _ = await asyncio.gather(
        engine.generate(prompts[0], replace(sampling, watched=())),
        engine.generate(prompts[0], replace(sampling, watched=(0, 9))),
        engine.score(prompts[1], range(20)),
    )
    for at, token in enumerate(bare.token_ids):
        expected = await engine.score(prompts[0].then(bare.token_ids[:at]), [token, 0, 9])
        assert bare.logprobs[at] == pytest.approx({token: expected[0]}, abs=1e-3)
        assert [watching.logprobs[at][shown] for shown in (token, 0, 9)] == pytest.approx(expected, abs=1e-3)


async def embeddings_arrive_in_any_dtype_and_read_only(engine, prompts):
    (media,) = prompts[0].media
    rows = torch.tensor(media.data).bfloat16()
    scores = []
    for data in (rows.float().numpy(), rows.view(torch.uint16).numpy(), rows.half().numpy()):
        data.flags.writeable = False
        changed = replace(media, key=f"{media.key}-{data.dtype}", data=data)
        scores.append(await engine.score(replace(prompts[0], media=(changed,)), range(8)))
    assert scores[1] == pytest.approx(scores[0], abs=1e-4)
    assert scores[2] == pytest.approx(scores[0], abs=1e-3)


async def the_context_cuts_an_answer(engine, prompts):
    answer = await engine.generate(Prompt((5,) * (engine.spec.context_length - 2)), Sampling(8))
    assert (len(answer.token_ids), answer.finish_reason) == (2, "length")


async def bad_requests_fail_alone(engine, prompts):
    good = prompts[0]
    (media,) = good.media

    def showing(**changes):
        return replace(good, media=(replace(media, key="other", **changes),))

    bad = [
        ("bad_embedding", showing(data=media.data[1:])),
        ("bad_embedding", showing(data=media.data[:, 1:])),
        ("bad_embedding", showing(data=media.data.astype(np.int32))),
        ("bad_embedding", showing(embedded=False)),
        ("bad_prompt", replace(good, token_ids=(*good.token_ids, SLOT))),
        ("bad_prompt", replace(good, adapter="unheard of")),
        ("bad_prompt", Prompt(())),
        ("bad_prompt", Prompt((engine.family.vocab_size,))),
        ("prompt_too_long", Prompt((5,) * engine.spec.context_length)),
    ]
    *errors, answer = await asyncio.gather(
        *(engine.generate(prompt, Sampling(4)) for prompt in (*(prompt for _, prompt in bad), good)),
        return_exceptions=True,
    )
    assert [error.code for error in errors] == [code for code, _ in bad]
    assert answer == await engine.generate(good, Sampling(4))
    with pytest.raises(RowError, match="vocabulary"):
        await engine.score(good, [engine.family.vocab_size])


async def cancelled_calls_leave_the_engine_sound(engine, prompts):
    expected = await engine.generate(prompts[0], Sampling(4))
    for turns in range(12):
        fresh = replace(prompts[0], media=(replace(prompts[0].media[0], key=f"cancelled-{turns}"),))
        call = asyncio.ensure_future(engine.generate(fresh, Sampling(900)))
        for _ in range(turns):
            await asyncio.sleep(0 if turns < 8 else 0.005)
        call.cancel()
        assert await engine.generate(fresh, Sampling(4)) == expected
        assert call.cancelled()


CHECKS = [
    neighbours_do_not_change_an_answer,
    a_stop_string_cuts_the_text_and_ends_the_request,
    a_stop_token_ends_the_answer,
    samples_follow_their_seed,
    samples_follow_the_models_distribution,
    a_penalty_weighs_on_the_tokens_already_seen,
    scores_are_the_next_tokens_log_probabilities,
    choices_score_as_their_tokens_do_one_by_one,
    watched_tokens_are_reported_at_each_step_whatever_the_sampling,
    embeddings_arrive_in_any_dtype_and_read_only,
    the_context_cuts_an_answer,
    bad_requests_fail_alone,
    cancelled_calls_leave_the_engine_sound,
]
