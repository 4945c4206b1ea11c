"""Weighs answers of several tokens, as a tree of their prefixes."""

from collections.abc import Sequence

Tokens = tuple[int, ...]
Tree = dict[Tokens, list[int]]  # the tokens that may follow each prefix
Scores = dict[Tokens, float]  # the log-probability of each path's last token


def tree_of(choices: Sequence[Tokens]) -> Tree:
    following: dict[Tokens, dict[int, None]] = {}
    for choice in choices:
        for depth, token in enumerate(choice):
            following.setdefault(choice[:depth], {})[token] = None
    return {prefix: list(tokens) for prefix, tokens in following.items()}


def likelihood(scores: Scores, path: Tokens) -> float:
    return sum(scores[path[: depth + 1]] for depth in range(len(path)))
