"""The cascade's promise, by seeded simulation."""

import numpy as np
import pytest

from pipeline.config.model import ModelConfig
from pipeline.config.steps import Cascade
from pipeline.errors import ConfigError
from pipeline.tasks.cascade import Pair, calibrate

SMALL = ModelConfig("small")
ROWS, TRIALS = 20_000, 400
# How likely the two models are to agree, by the small one's probability.
WORLDS = {
    "calibrated": lambda sure: sure,
    "overconfident": lambda sure: sure**4,
    "no signal": lambda sure: np.full_like(sure, 0.9),
    "wrong when surest": lambda sure: np.where(sure > 0.999, 0.7, 1.0),
    "just short": lambda sure: np.full_like(sure, 0.968),
}


def simulate(world, threshold_of, ties=False):
    """For each trial: the agreement on all rows at the sample's threshold, and the share that stays cheap."""
    rng = np.random.default_rng(0)
    sure = 1 - rng.beta(0.5, 2, ROWS) / 2
    sure = sure.round(2) if ties else sure
    agrees = rng.random(ROWS) < WORLDS[world](sure)
    results = []
    for _ in range(TRIALS):
        rows = rng.choice(ROWS, 500, replace=False)
        kept = sure > threshold_of(list(map(Pair, range(500), sure[rows].tolist(), agrees[rows].tolist())))
        results.append((1 - (kept & ~agrees).mean(), kept.mean()))
    return np.array(results).T


def ours(sample):
    return calibrate(sample, Cascade(SMALL, agreement=0.97, confidence=0.95)).threshold


@pytest.mark.slow
@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("world", WORLDS)
def test_the_agreement_is_reached_as_often_as_promised(world, ties):
    agreement, cheap = simulate(world, ours, ties)
    assert (agreement < 0.97).mean() <= 0.05 + 2 * (0.05 * 0.95 / TRIALS) ** 0.5  # the trials' own noise
    assert world != "calibrated" or cheap.mean() > 0.5


@pytest.mark.slow
def test_a_threshold_that_only_fits_the_sample_breaks_the_promise():
    def fitted(sample):
        return sorted((pair.sureness for pair in sample if not pair.agrees), reverse=True)[15]

    assert (simulate("calibrated", fitted)[0] < 0.97).mean() > 0.3


@pytest.mark.slow
def test_too_few_rows_to_show_anything_all_go_to_the_large_model():
    assert ours([Pair(draw, 0.99, True) for draw in range(98)]) == 1
    assert ours([Pair(draw, 0.99, True) for draw in range(99)]) == 0
    with pytest.raises(ConfigError, match="too small"):
        Cascade(SMALL, sample=98)
