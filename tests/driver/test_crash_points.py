"""A kill at any storage call loses nothing that was stored. `pytest -s` shows the work that was redone."""

import pytest

from tests.support.crashes import Crashes

_SEEDS = (3, 5, 10)  # each form of input, and each way to find copies


@pytest.fixture
def crashes(tmp_path, cheap_model, monkeypatch):
    return Crashes(tmp_path, cheap_model, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "most"), [(1, 12), pytest.param(4, 40, marks=pytest.mark.long, id="cascade")])
def test_a_sample_of_crash_points(crashes, seed, most):
    crashes.history(seed, most)
    print(f"Seed {seed}: {crashes}")
    assert not crashes.failures
    assert crashes.counts["crash points"] == most


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("seed", _SEEDS)
def test_every_crash_point(crashes, seed):
    crashes.history(seed)
    print(f"Seed {seed}: {crashes}")
    assert not crashes.failures
    assert crashes.counts["crash points"] >= 1000 / len(_SEEDS)
