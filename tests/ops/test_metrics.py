"""The arithmetic behind the metrics. test_ray_jobs.py scrapes them."""

import re
from collections import Counter
from types import SimpleNamespace as Record

from pipeline.runners.metrics import COUNTERS, GAUGES, Metrics
from tests.ops.support import ROOT


def test_a_second_pass_over_a_shard_is_no_reuse():
    a, b = (Record(shard=Record(name=name), indexed=Record(requests=10, media_refs=5)) for name in "ab")
    metrics = Metrics("out", Record(entries={}), counts := Counter())
    metrics.count_reuse([a], [(a.shard, Record(requests=7, media=4))])
    metrics.count_reuse([a, b], [(a.shard, Record(requests=1, media=1)), (b.shard, Record(requests=8, media=5))])
    assert counts == {"requests_reused": 3 + 2, "media_reused": 1}


def test_the_manual_lists_every_metric():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/clusters.md").read_text().partition("## Metrics")[2]))
    assert {*GAUGES, *(f"{name}_total" for name in COUNTERS)} <= listed
