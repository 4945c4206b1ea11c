from types import SimpleNamespace

import pytest

from pipeline.runtime.pacing import PACES, engine_calls


@pytest.mark.parametrize(
    ("shard_items", "queue_mib", "calls"),
    [(12_800, 1024, 8), (16, 1024, 64), (12_800, 24, 3), (16, 24, 24), (12_800, 1, 2)],
)
def test_an_engine_holds_four_times_its_capacity_however_small_the_shards(shard_items, queue_mib, calls):
    job = SimpleNamespace(engine=SimpleNamespace(queue_mib=queue_mib))
    recipe = SimpleNamespace(job=job, family=SimpleNamespace(patches_per_row=4, hidden_size=512))
    parts = [SimpleNamespace(items=shard_items, requests=shard_items, embedding_rows=64 * shard_items)] * 3
    assert engine_calls(recipe, parts, 256, 128, PACES["gpu"]) == calls
