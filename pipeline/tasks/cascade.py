"""Where a small model's choice may stand in for a large one's.

Both answer a random sample of the rows. A row is a miss if the two differ and the small model is sure enough to keep
it. Misses can only grow as the threshold falls, so the lowest threshold whose misses in the sample pass an exact
binomial test holds for all the rows with the stated confidence, although the same sample chose it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.steps import Cascade
from pipeline.io.keys import hash_values


class Pair(NamedTuple):
    """One row that the small model has answered. The rows with the smallest draws are the sample."""

    draw: int
    sureness: float
    agrees: bool | None  # None until the large model has answered


@dataclass(frozen=True)
class Calibration:
    last_draw: int = -1  # of the sample
    threshold: float | None = None  # the small model's choice stands where it is surer than this

    def escalates(self, small: pa.Table, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For the small model's outcomes: whether the large one is asked, and whether that is known yet."""
        anyway = pc.is_valid(small["error"]).to_numpy() | (draws <= self.last_draw)
        if self.threshold is None:
            return anyway, anyway
        return anyway | (sureness(small) <= self.threshold), np.ones(len(small), bool)


def draws_of(row_ids: pa.ChunkedArray, seed: int) -> np.ndarray:
    return np.array([int(hash_values("cascade", seed, row_id)[:15], 16) for row_id in row_ids.to_pylist()], np.int64)


def sureness(outcomes: pa.Table) -> np.ndarray:
    """The probability of the winning choice, or 0 where there is none."""
    return np.array([max(shares or [0.0]) for shares in outcomes["probabilities"].to_pylist()])


def first_pairs(small: pa.Table, large: pa.Table, draws: np.ndarray, count: int) -> list[Pair]:
    """A large model that fails on a row does not agree with it."""
    answered = np.flatnonzero(pc.is_valid(small["probabilities"]).to_numpy())
    chosen = answered[np.argsort(draws[answered])[:count]]
    small, large = small.take(chosen), large.take(chosen)
    agrees = pc.if_else(large["settled"], pc.equal(small["text"], large["text"]).fill_null(False), None)
    return list(map(Pair, draws[chosen].tolist(), sureness(small).tolist(), agrees.to_pylist()))


def calibrate(sample: Sequence[Pair], config: Cascade) -> Calibration:
    last_draw = max(pair.draw for pair in sample)
    if any(pair.agrees is None for pair in sample):
        return Calibration(last_draw)
    from scipy.stats import binom

    passing = binom.cdf(np.arange(len(sample)), len(sample), 1 - config.agreement) <= 1 - config.confidence
    differing = sorted((pair.sureness for pair in sample if not pair.agrees), reverse=True)
    # Allowing k misses sends the next surest disagreement, and all that is less sure, to the large model.
    thresholds = [1.0, *differing, 0.0]
    return Calibration(last_draw, thresholds[min(int(passing.sum()), len(differing) + 1)])
