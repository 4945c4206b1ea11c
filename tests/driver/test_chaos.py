"""Whatever is killed or fails, the output ends equal to a clean run's. `pytest -s` shows the work that was redone."""

import pytest

from tests.support.chaos import soak

pytestmark = [pytest.mark.ray, pytest.mark.s3]

KILLS = {"kill_driver": 1, "kill_engine": 1, "kill_encoder": 1, "kill_task": 1, "replace_node": 1}
SHORT = KILLS | {"outage": 1, "lost_reply": 1, "throttle": 1, "full_disk": 1}
# The full soak is this many, 105, for each of two seeds.
FULL = {"kill_driver": 2, "kill_engine": 5, "kill_encoder": 2, "kill_task": 6, "replace_node": 2, "lose_node": 1}
FULL |= {"outage": 28, "lost_reply": 28, "throttle": 29, "full_disk": 2}
HELD = 32  # requests that two engines can have answered and not yet stored or handed on


@pytest.fixture(scope="module")
def chaos(store, tmp_path_factory, cheap_model):
    with soak(tmp_path_factory.mktemp("soak"), cheap_model, store, shards=12) as started:
        yield started


def test_the_clean_run_is_right(chaos, oracle):
    assert len(chaos.reference) == 720
    assert all(oracle.matches(row["caption"], row["number"]) for row in chaos.reference)


@pytest.mark.parametrize(
    ("seed", "faults", "place"),
    [
        pytest.param(2, SHORT, "s3", id="short"),
        pytest.param(1, KILLS | {"full_disk": 1}, "folder", id="folder", marks=pytest.mark.long),
        *(pytest.param(seed, FULL, "s3", id=f"full{seed}", marks=pytest.mark.long) for seed in (3, 4)),
    ],
)
def test_nothing_is_lost_or_doubled(chaos, store, tmp_path, seed, faults, place):
    cost = chaos.run(seed, faults, f"{store.uri}/{seed}" if place == "s3" else tmp_path)
    print(f"Equal to a clean run: {cost}")
    losses = cost.get("failed_runs", 0) + sum(
        count for name, count in faults.items() if name in KILLS or "node" in name
    )
    assert cost["requests_redone"] <= HELD * losses


@pytest.mark.long
def test_a_run_starts_while_a_dead_node_is_still_listed(chaos, tmp_path):
    lost, chaos.workers[0] = chaos.workers[0], None
    chaos.replace_nodes()
    chaos.nodes.lose(lost)
    assert chaos.clean_run(str(tmp_path / "out"))["requests_redone"] == 0
