"""How choices of several tokens are weighed, and in how few requests."""

import asyncio
import math

import pytest

from pipeline.engines.choices import paths_of, score_by_paths, tree_of
from pipeline.records import Prompt
from pipeline.tasks.choices import choice_probabilities
from tests.support.stand_in import StandIn


def test_a_choice_is_weighed_over_all_its_tokens():
    likelihood = {(9, 5): {1: 0.6, 2: 0.3}, (9, 5, 1): {3: 0.1, 4: 0.2}}

    class Scoring(StandIn):
        async def score(self, prompt, candidates):
            return [math.log(likelihood[prompt.token_ids][token]) for token in candidates]

    choices = [(5, 1, 3), (5, 2), (5, 1, 4)]
    shares = asyncio.run(choice_probabilities(Scoring(None, None), Prompt((9,)), choices))
    assert shares == pytest.approx([0.06 / 0.48, 0.3 / 0.48, 0.12 / 0.48])


@pytest.mark.parametrize(("steps", "requests"), [(9, 2), (2, 3), (1, 6)])
def test_a_request_scores_as_much_of_its_path_as_the_engine_can_follow(steps, requests):
    choices, asked = [(1,), (2, 3, 4, 5), (2, 6), (7, 8, 9), (7, 8, 1)], []

    async def follow(tree, path):
        asked.append(path[0])
        return [{token: -token * 10 ** len(prefix) for token in tree[prefix]} for prefix in path[:steps]]

    assert asyncio.run(score_by_paths(choices, follow)) == [-1, -5432, -62, -987, -187]
    assert len(asked) == requests and asked[0] == ()
    assert len(paths_of(tree_of(choices))) == 2
