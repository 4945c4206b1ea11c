"""A kill at any storage call loses nothing that was stored. `pytest -s` shows the work that was redone."""

import pytest

from tests.support.crashes import Crashes

_SEEDS = (3, 4, 5)  # each form of input, each way to find copies, and a cascade


@pytest.fixture
def crashes(tmp_path, cheap_model, monkeypatch):
    return Crashes(tmp_path, cheap_model, monkeypatch)


@pytest.mark.slow
def test_a_sample_of_crash_points(crashes):
    crashes.history(seed=1, most=12)
    assert not crashes.failures
    assert crashes.counts["crash points"] == 12


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("seed", _SEEDS)
def test_every_crash_point(crashes, seed):
    crashes.history(seed)
    print(f"Seed {seed}: {crashes}")
    assert not crashes.failures
    assert crashes.counts["crash points"] >= 1000 / len(_SEEDS)
