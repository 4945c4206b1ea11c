"""Stages as plain classes, with no Ray."""

import asyncio
import json
import math
import sys
import weakref
from types import MethodType, SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.config.jobfile import load_job
from pipeline.engines import Engine
from pipeline.io import tables
from pipeline.media import decode
from pipeline.planning.resolved import ResolvedJob
from pipeline.records import Prompt
from pipeline.sources import discover
from pipeline.stages.encode import Encoder
from pipeline.stages.group import MAX_PROMPTS, Grouper
from pipeline.stages.index import Indexer
from pipeline.stages.load import MediaReader, Preparer
from pipeline.stages.parcels import Order, Parcel, pack, unpack
from pipeline.state.distinct import count_distinct, to_count
from pipeline.state.folder import StateFolder
from pipeline.tasks.choices import choice_probabilities
from tests.support.jobs import picture, stand_in_job, write_shard


@pytest.fixture
def index(tmp_path, cheap_model):
    def index(settings=None):
        resolved = ResolvedJob.resolve(load_job(stand_in_job(tmp_path, cheap_model), settings or {}))
        state = StateFolder(str(tmp_path / "out"))
        shards = discover(resolved.job.input)
        indexed = [Indexer(resolved, state)(shard)[1] for shard in shards]
        requests = pa.concat_tables(tables.read_table(state.index_file(part.requests_id)) for part in indexed)
        return SimpleNamespace(resolved=resolved, state=state, shards=shards, indexed=indexed, requests=requests)

    return index


def group(plan, folder):
    grouper = Grouper(plan.resolved, plan.state, "run", 1, str(folder))
    requests = pa.concat_tables(grouper.read((at, part.requests_id)) for at, part in enumerate(plan.indexed))
    return grouper.gather(grouper.make_items(grouper.drop_answered(requests)))


def read(plan, work, **options):
    return list(MediaReader(plan.state, **options)(Order(0, plan.resolved, "run", 100, [(plan.shards[0], work.uri)])))


@pytest.mark.parametrize(
    ("settings", "same"),
    [
        ({"tasks.caption.prompt": "Describe it!"}, False),
        ({"tasks.caption.system": "Be brief."}, False),
        ({"tasks.caption.max_tokens": 9}, False),
        ({"tasks.caption.stop": ["."]}, False),
        ({"tasks.caption.temperature": 0.5}, False),
        ({"tasks.caption.choices": ["a", "b"]}, False),
        ({"model.dtype": "bfloat16"}, False),
        ({"engine.args.quantization": "fp8"}, False),
        ({"tasks": {"renamed": {"prompt": "Describe it."}}}, True),
        ({"tasks.caption.seed": 3}, True),
        ({"engine.replicas": 3, "engine.backend": "transformers", "encoder.mode": "pool"}, True),
        ({"engine.args.max_num_seqs": 3}, True),
    ],
)
def test_a_key_follows_what_changes_the_answer_and_nothing_else(tmp_path, index, settings, same):
    write_shard(tmp_path / "in/a.parquet", [1])
    base = {"tasks.caption.max_tokens": 256}
    assert index(base).requests["key"].equals(index(base | settings).requests["key"]) == same


def test_an_answer_is_cut_to_the_room_that_the_context_leaves(tmp_path, index):
    write_shard(tmp_path / "in/a.parquet", [1])
    [length] = index().requests["prompt_tokens"].to_pylist()
    [fits] = index({"engine.context_length": length + 3}).requests.to_pylist()
    assert json.loads(fits["sampling"]) == {"max_tokens": 3}
    [full] = index({"engine.context_length": length}).requests.to_pylist()
    assert full["key"] is None and f"takes {length} tokens" in full["error"]["message"]


def test_the_first_copy_owns_an_item_and_large_items_are_split(tmp_path, index):
    write_shard(tmp_path / "in/a.parquet", [1, 2], text=["x", "x"])
    count = MAX_PROMPTS + 5
    write_shard(tmp_path / "in/b.parquet", [1] + [3] * count, text=["y", *map(str, range(count))])
    first, second = group(index({"tasks.caption.prompt": "{{ text }}"}), tmp_path / "work")
    assert [len(item) for item in tables.read_table(first.uri)["requests"]] == [2, 1]
    assert [len(item) for item in tables.read_table(second.uri)["requests"]] == [MAX_PROMPTS, 5]


@pytest.mark.parametrize(("cache_mib", "encoded"), [(128, 3), (2048, 3), (0, 4)])
def test_the_encoder_reuses_pictures_that_items_share(tmp_path, index, cache_mib, encoded):
    (tmp_path / "in").mkdir()
    images = [[picture(1), picture(2)], [picture(2), picture(3)]]
    pq.write_table(pa.table({"images": images}), tmp_path / "in/a.parquet")
    plan = index({"encoder.cache_mib": cache_mib})
    [work] = group(plan, tmp_path / "work")
    encoder = Encoder(plan.resolved, "cpu")
    try:
        fetched = read(plan, work, parcel_patches=plan.resolved.family.patches_per_row)
        first, second = (encoder(Preparer(plan.resolved, True)(parcel)) for parcel in fetched)
    finally:
        encoder.close()
    assert (first.counts + second.counts)["media_encoded"] == encoded
    np.testing.assert_allclose(first.items[0].media[1], second.items[0].media[0], atol=1e-4)
    assert second.items[0].media[0].flags.owndata == bool(cache_mib)  # or it would keep its whole batch cached


@pytest.mark.parametrize("pooled", [True, False])
def test_an_item_carries_its_media_in_one_form_at_a_time(tmp_path, index, pooled):
    write_shard(tmp_path / "in/a.parquet", [1, 2])
    plan = index()
    [parcel] = read(plan, *group(plan, tmp_path / "work"))
    good, bad = parcel.items
    pixels = decode(good.files[0], "image", plan.resolved.job.media)
    bad.files = [bad.files[0][:20]]
    Preparer(plan.resolved, pooled)(parcel)
    assert (bad.error.code, bad.files, bad.prepared, bad.media) == ("undecodable", [], [], [])
    assert (good.error, good.files, len(good.prepared), len(good.media)) == (None, [], pooled, not pooled)
    if pooled:
        encoder = Encoder(plan.resolved, "cpu")
        encoder(parcel)
        encoder.close()
        family = plan.resolved.family
        assert (good.prepared, good.media[0].shape) == ([], (family.layout(good.infos[0]).rows, family.hidden_size))
    else:
        assert np.array_equal(good.media[0], pixels)


def test_a_workers_imports_are_not_counted_as_resizing(tmp_path, index, monkeypatch):
    write_shard(tmp_path / "in/a.parquet", [1, 2, 3])
    plan = index()
    [work] = group(plan, tmp_path / "work")
    prepare, clock = Preparer(plan.resolved, True), SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    prepare(*read(plan, work))  # so that nothing real is left to import

    def decode_in_a_second(*arguments):
        clock.now += 1 if "a_large_library" in sys.modules else 100
        monkeypatch.setitem(sys.modules, "a_large_library", sys)
        return decode(*arguments)

    monkeypatch.setattr("pipeline.stages.load.time", clock)
    monkeypatch.setattr("pipeline.stages.load.decode", decode_in_a_second)
    assert [prepare(*read(plan, work)).busy["prepare"] for _ in range(2)] == [2, 3]


def test_the_count_of_distinct_media_is_exact_when_small_and_close_when_large(tmp_path, index):
    write_shard(tmp_path / "in/a.parquet", list(range(600)))
    write_shard(tmp_path / "in/b.parquet", list(range(400, 1000)))
    plan = index()
    for shards, distinct in ((plan.indexed[:1], 600), (plan.indexed, 1000), (plan.indexed[1:], 600)):
        assert count_distinct(plan.state, to_count(shards)) == {"media_unique": distinct, "requests_unique": distinct}
    assert count_distinct(plan.state, to_count(plan.indexed), kept=400)["media_unique"] == pytest.approx(1000, rel=0.2)


def test_a_choice_is_weighed_over_all_its_tokens():
    likelihood = {(9, 5): {1: 0.6, 2: 0.3}, (9, 5, 1): {3: 0.1, 4: 0.2}}

    async def score(prompt, candidates):
        return [math.log(likelihood[prompt.token_ids][token]) for token in candidates]

    choices = [(5, 1, 3), (5, 2), (5, 1, 4)]
    engine = SimpleNamespace(score=score)
    engine.score_choices = MethodType(Engine.score_choices, engine)
    shares = asyncio.run(choice_probabilities(engine, Prompt((9,)), choices))
    assert shares == pytest.approx([0.06 / 0.48, 0.3 / 0.48, 0.12 / 0.48])


def test_arrays_arrive_whole_and_without_a_copy():
    arrays = [np.arange(6, dtype=np.uint16).reshape(2, 3), np.zeros((0, 3), np.uint8), np.eye(3)[:, ::2]]
    block = pack(arrays)
    [received] = unpack(block)
    assert all(np.array_equal(*pair) for pair in zip(arrays, received, strict=True))
    assert received[0].ctypes.data == block["arrays"][0].values.buffers()[2].address
    assert unpack(pack(Parcel())) == [Parcel()]


@pytest.mark.parametrize(
    ("bounds", "copied"),
    [([(0, 2), (2, 2), (2, 3), (3, 6)], False), ([(1, 2), (2, 4), (5, 6)], True), ([(3, 6), (0, 3)], True)],
)
def test_arrays_that_are_neighbours_in_memory_are_packed_where_they_lie(bounds, copied):
    batch = np.arange(24, dtype=np.uint16).reshape(6, 4).copy()
    expected = [batch[start:end].tolist() for start, end in bounds]
    alive = weakref.ref(batch)
    block = pack([batch[start:end] for start, end in bounds])
    del batch
    assert (alive() is None) == copied
    [received] = unpack(block)
    assert [array.tolist() for array in received] == expected
