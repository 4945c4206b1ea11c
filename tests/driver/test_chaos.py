"""After any kills, a rerun's output equals an undisturbed run's. The rounds on S3 also stop the store."""

import pytest

from tests.support.chaos import Chaos, add_worker, two_nodes

pytestmark = [pytest.mark.ray, pytest.mark.s3]


@pytest.fixture(scope="module")
def chaos(store, tmp_path_factory, cheap_model):
    with two_nodes() as cluster:
        yield Chaos(cluster, tmp_path_factory.mktemp("chaos"), cheap_model)


def test_the_undisturbed_run_is_right(chaos, oracle):
    assert len(chaos.reference) == 720
    assert all(oracle.matches(row["caption"], row["number"]) for row in chaos.reference)


@pytest.mark.parametrize(("seed", "place"), [pytest.param(1, "local", marks=pytest.mark.long), (2, "s3")])
def test_nothing_is_lost_or_doubled(chaos, store, tmp_path, seed, place):
    if place == "s3":
        chaos.round(seed, f"{store.uri}/{seed}", store)
    else:
        chaos.round(seed, str(tmp_path / "out"))


@pytest.mark.long
def test_a_run_starts_while_a_dead_node_is_still_listed(chaos, tmp_path):
    [node] = chaos.cluster.worker_nodes
    add_worker(chaos.cluster)
    chaos.cluster.remove_node(node, allow_graceful=False)
    assert len(chaos.finish(str(tmp_path / "out"))) == 720
