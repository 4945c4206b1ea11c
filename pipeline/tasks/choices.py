"""The probability of each of a task's choices, on any engine."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix

from pipeline.engines.base import Engine
from pipeline.records import Prompt


def opening_length(choices: Sequence[tuple[int, ...]]) -> int:
    """The tokens that all choices open with, which weigh the same on each."""
    return len(commonprefix(choices))


async def choice_probabilities(engine: Engine, prompt: Prompt, choices: Sequence[tuple[int, ...]]) -> list[float]:
    """Each choice's likelihood over all its tokens, as a share of all the choices' likelihood."""
    shared = opening_length(choices)
    prompt = replace(prompt, token_ids=prompt.token_ids + choices[0][:shared])
    choices = [choice[shared:] for choice in choices]
    following: dict[tuple[int, ...], list[int]] = {}
    for choice in choices:
        for depth, token in enumerate(choice):
            tokens = following.setdefault(choice[:depth], [])
            if token not in tokens:
                tokens.append(token)

    async def score(prefix: tuple[int, ...]) -> dict[tuple[int, ...], float]:
        scores = await engine.score(replace(prompt, token_ids=prompt.token_ids + prefix), following[prefix])
        return {(*prefix, token): value for token, value in zip(following[prefix], scores, strict=True)}

    # The bare prompt goes first, so that the longer ones find it in the prefix cache.
    steps = await score(())
    for more in await asyncio.gather(*(score(prefix) for prefix in following if prefix)):
        steps |= more
    totals = [sum(steps[choice[: depth + 1]] for depth in range(len(choice))) for choice in choices]
    weights = [math.exp(total - max(totals)) for total in totals]
    return [weight / sum(weights) for weight in weights]
