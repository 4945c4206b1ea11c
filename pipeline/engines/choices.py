"""Choices of several tokens, as a tree of their prefixes, and its scores from as few requests as possible."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence

Tokens = tuple[int, ...]
Tree = dict[Tokens, list[int]]  # the tokens that may follow each prefix
Scores = dict[Tokens, float]  # the log-probability of each one's last token
Path = list[Tokens]  # prefixes, each one token longer than the last
# The log-probabilities of what may follow a path's first prefix, and as many more as one request can give.
Follow = Callable[[Tree, Path], Awaitable[Sequence[Mapping[int, float]]]]


def tree_of(choices: Sequence[Tokens]) -> Tree:
    following: dict[Tokens, dict[int, None]] = {}
    for choice in choices:
        for depth, token in enumerate(choice):
            following.setdefault(choice[:depth], {})[token] = None
    return {prefix: list(tokens) for prefix, tokens in following.items()}


def paths_of(tree: Tree) -> list[Path]:
    """The fewest that hold each prefix once. The first begins at the bare prompt."""
    paths: list[Path] = []
    left = set(tree)
    for end in sorted(tree, key=len, reverse=True):
        if path := [end[:length] for length in range(len(end) + 1) if end[:length] in left]:
            paths.append(path)
            left.difference_update(path)
    return paths


def likelihood(scores: Scores, choice: Tokens) -> float:
    return sum(scores[choice[: depth + 1]] for depth in range(len(choice)))


async def score_by_paths(choices: Sequence[Tokens], follow: Follow) -> list[float]:
    tree = tree_of(choices)
    scores: Scores = {}

    async def walk(path: Path) -> None:
        while path:
            steps = await follow(tree, path)
            for prefix, step in zip(path, steps, strict=False):
                scores.update({(*prefix, token): step[token] for token in tree[prefix]})
            path = path[len(steps) :]

    # One goes first, so that the others find the prompt in the prefix cache.
    first, *others = paths_of(tree)
    await walk(first)
    await asyncio.gather(*map(walk, others))
    return [likelihood(scores, choice) for choice in choices]
