"""What choices cost in one engine on a CPU: python -m benchmarks.choices [--backend NAME] [--tiles N] [--block N]

Each set of choices is scored for each photo as a job scores it, and again with a request for each prefix.
Prints a line of JSON for each set.
"""

import argparse
import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock
from uuid import uuid4

import numpy as np
import psutil

from benchmarks.loopback import keep_to_loopback
from pipeline.checks.local_answers import make_prompts
from pipeline.config.model import ModelConfig
from pipeline.engines import Engine, open_engine
from pipeline.engines.requests import lay_out
from pipeline.models import open_family
from pipeline.records import Prompt
from tests.engines.support import case, photo, spec_for

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTOS = ("chelsea", "coffee")
CHOICES = {
    "words": ["Yes", "No"],
    "phrases": ["A tabby cat", "A cup of coffee", "An astronaut in orange", "A rocket on its launch pad"],
    "sentences": [
        "It shows an animal that is looking at the camera.",
        "There is something to eat or drink on a table.",
        "Somebody in a uniform is posing for a portrait.",
    ],
}


def cpu_seconds() -> float:
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (own, *own.children(recursive=True)))


async def trial(
    engine: Any, score: Callable[[Prompt], Awaitable[list[float]]], prompts: Sequence[Prompt]
) -> tuple[np.ndarray, dict[str, float]]:
    """The scores, and their cost for each photo. Under new keys, the pictures are in no cache."""
    prompts = [replace(one, media=tuple(replace(part, key=uuid4().hex) for part in one.media)) for one in prompts]
    tokens, seconds = engine.computed_tokens, cpu_seconds()
    with mock.patch.object(engine, "_ask", wraps=engine._ask) as ask:
        scores = np.array(await asyncio.gather(*map(score, prompts)))
    cost = {"requests": ask.call_count, "tokens": engine.computed_tokens - tokens, "cpu_s": cpu_seconds() - seconds}
    return scores, {name: round(total / len(prompts), 2) for name, total in cost.items()}


async def measure(engine: Engine, prompts: Sequence[Prompt]) -> None:
    length = np.mean([len(lay_out(engine.family, engine.spec, prompt)[0]) for prompt in prompts])
    try:
        await engine.start()
        await trial(engine, partial(engine.score, candidates=[0]), prompts[:1])  # warms it up
        for name, texts in CHOICES.items():
            choices = engine.family.encode_choices(texts)
            ours, together = await trial(engine, partial(engine.score_choices, choices=choices), prompts)
            plain, by_prefix = await trial(engine, partial(Engine.score_choices, engine, choices=choices), prompts)
            line = {"choices": name, "prompt_tokens": length, "together": together, "by_prefix": by_prefix}
            line |= {"largest_difference": abs(ours - plain).max(), "winners": [texts[at] for at in ours.argmax(1)]}
            print(json.dumps(line), flush=True)
    finally:
        engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="vllm", choices=["vllm", "transformers"])
    parser.add_argument("--tiles", type=int, default=1)
    parser.add_argument("--block", type=int, help="vLLM's block_size")
    arguments = parser.parse_args()
    keep_to_loopback()
    family = open_family(ModelConfig(MODEL, dtype="float32", max_tiles=arguments.tiles))
    spec = spec_for(arguments.backend, {"block_size": arguments.block} if arguments.block else {})
    prompts = make_prompts(family, spec, [case(photo(name), "What is in this photo?") for name in PHOTOS])
    asyncio.run(measure(open_engine(family, spec), prompts))


if __name__ == "__main__":
    main()
