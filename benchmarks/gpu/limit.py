"""The two halves of the limit: the language model alone on plain tokens, and mmpipe's tower alone."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np

from benchmarks.gpu.offline import answer
from benchmarks.gpu.rates import Tally
from benchmarks.gpu.trial import WARM_UP_PICTURES, Line, Trial, info_of
from benchmarks.gpu.workloads import Workload
from pipeline import media

_TOWER_PICTURES, _TOWER_PASSES = 512, 3
_NOT_FOR_PLAIN_TOKENS = (
    "limit_mm_per_prompt",
    "mm_processor_kwargs",
    "prefix_match_unit",
    "enable_mamba_shared_prefix_checkpoint",
    "scheduling_policy",
)


def language(trial: Trial) -> Iterator[Line]:
    """No tower, tokenizer, log-probabilities or prefix cache. A picture's questions are one prompt, with one answer."""
    engine = trial.set_up_stock()
    from vllm import LLM, SamplingParams

    arguments = {name: value for name, value in trial.stock_arguments.items() if name not in _NOT_FOR_PLAIN_TOKENS}
    arguments |= {"language_model_only": True, "skip_tokenizer_init": True, "enable_prefix_caching": False}
    llm = LLM(trial.model, **arguments)
    engine |= {"arguments": arguments, "start_seconds": round(time.time() - trial.started, 1)}

    sizes = [len(trial.family.layout(info_of(file)).token_ids) for file in trial.pictures(max(trial.rows.values()))]
    for workload in trial.workloads:
        joined = replace(workload, questions=workload.questions[:1])
        lengths = np.array(sizes[: trial.rows[workload.name]]) + _distinct_text_tokens(trial, workload)
        sampling = SamplingParams(temperature=0, max_tokens=workload.tokens, ignore_eos=True, detokenize=False)
        for count in (WARM_UP_PICTURES, None):
            tally = Tally(trial, joined)
            answer(llm, _plain(trial, lengths[:count]), sampling, trial.in_flight(joined), tally)
        yield tally.line() | engine


def _distinct_text_tokens(trial: Trial, workload: Workload) -> int:
    """Beside the picture, with what the questions share counted once."""
    chats = [trial.chat(question) for question in workload.questions]
    shared = len(list(takewhile(lambda step: len(set(step)) == 1, zip(*chats, strict=False))))
    return shared - 1 + sum(len(chat) - shared for chat in chats)


def _plain(trial: Trial, lengths: np.ndarray) -> Iterator[list[Any]]:
    random = np.random.default_rng(0)
    tokens = np.setdiff1d(np.arange(trial.family.vocab_size), list(trial.family.tokenizer.markers.values()))
    for length in lengths:
        yield [{"type": "token", "prompt_token_ids": random.choice(tokens, length).tolist()}]


def tower(trial: Trial) -> Iterator[Line]:
    """The device's own seconds, with full batches always waiting."""
    from pipeline.models.towers.runner import TowerRunner

    family = trial.family
    files = trial.pictures(min(_TOWER_PICTURES, max(trial.rows.values())))

    def prepare(file: bytes) -> Any:
        return family.prepare(media.decode(file, "image", trial.resolved.media), info_of(file))

    with ThreadPoolExecutor(trial.front_ends) as pool:
        prepared = list(pool.map(prepare, files))
    runner = TowerRunner(family, trial.device, family.resolve_dtype(trial.device))
    seconds = []
    for _ in range(1 + _TOWER_PASSES):  # the first compiles kernels
        before = runner.busy_seconds
        for embedding in list(map(runner.submit, prepared)):
            embedding.result()
        seconds.append(runner.busy_seconds - before)
    runner.close()
    yield {"rate": round(len(files) / min(seconds[1:]), 2), "gpus": 1, "pictures": len(files)}
