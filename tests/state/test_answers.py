import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.io import tables
from pipeline.io.keys import hash_values
from pipeline.io.schemas import ANSWERS
from pipeline.state.answers import AnswerStore

FAULT = {"code": "timeout", "message": "", "transient": True}


def answers(numbers, **values):
    rows = [{"key": hash_values(number), "text": str(number), "run": "r", "time": 1.0} | values for number in numbers]
    return pa.Table.from_pylist(rows, ANSWERS)


def texts(store, numbers):
    found = store.look_up(pa.chunked_array([[hash_values(number) for number in numbers]], pa.string()))
    return sorted(found["text"].to_pylist())


@pytest.fixture
def store(tmp_path):
    return AnswerStore(str(tmp_path / "answers"))


def test_a_key_has_one_answer_the_first_success(store):
    assert texts(store, [1]) == []
    store.add(answers([1, 2], text="old error", error=FAULT, time=0.0))
    store.add(answers([1, 2], text="new error", error=FAULT, time=9.0))
    store.add(answers([1], text="second", time=3.0))
    store.add(answers([1], text="first", time=2.0))
    assert texts(store, [1, 1, 2, 3]) == ["first", "new error"]


def test_keys_are_found_across_ranges_and_row_groups(store):
    for bucket, own in tables.split_by(tables.with_buckets(answers(range(40_000)), 1), "bucket"):
        store.add(own, "ab", 1, bucket)
    for wanted in (range(0, 41_000, 7), [5], []):
        assert texts(store, wanted) == sorted(str(number) for number in wanted if number < 40_000)


@pytest.mark.parametrize("listing", ["stale", "torn"])
def test_another_jobs_compaction_does_not_break_a_read(store, monkeypatch, listing):
    store.add(answers([1]))
    store.add(answers([2]))
    before = store.files()
    store.add(answers([1, 2]))
    store.remove(before)
    # A torn listing passed the new name too early, and reached the old ones too late.
    listings = iter([before if listing == "stale" else []])
    files = AnswerStore.files
    monkeypatch.setattr(AnswerStore, "files", lambda self: next(listings, files(self)))
    assert texts(store, [1, 2]) == ["1", "2"]


def test_compaction_leaves_a_large_set_alone(store):
    store.add(answers(range(1000)))
    for number in range(15):
        store.add(answers([1000 + number]))
    assert store.to_compact() == []
    store.add(answers([2000]))
    assert [file.rows for file in store.to_compact()] == [1] * 16


def test_a_look_up_reads_only_the_row_groups_that_hold_its_keys(store, monkeypatch):
    store.add(answers(range(10_000)))
    read, groups = pq.ParquetFile.read_row_groups, []
    monkeypatch.setattr(pq.ParquetFile, "read", None)
    monkeypatch.setattr(pq.ParquetFile, "read_row_groups", lambda *call: groups.extend(call[1]) or read(*call))
    assert texts(store, [5, *range(10_000, 11_000)]) == ["5"] and len(groups) == 1


def test_keys_that_begin_alike_are_found_on_both_sides_of_a_row_groups_end(store):
    keys = pa.array([f"{number:032x}" for number in range(3500)])
    store.add(tables.with_column(answers(range(3500)), "key", keys))
    for number in (0, 1500, 2500, 3499):
        assert store.look_up(pa.chunked_array([keys[number : number + 1]]))["text"].to_pylist() == [str(number)]


def test_files_without_tags_or_a_later_column_are_read_with_the_others(store):
    store.add(answers([1], reasoning="because"))
    old = answers(range(2, 50)).drop_columns("reasoning").sort_by("key")
    pq.write_table(old, f"{store.uri}/{'a' * 32}-0-0-48.pq", row_group_size=10)
    assert texts(store, [1, 2, 49, 50]) == ["1", "2", "49"]
    assert pa.concat_tables(map(store.read, store.files()))["reasoning"].drop_null().to_pylist() == ["because"]


def test_a_large_set_is_not_opened_again_for_keys_that_it_lacks(store, monkeypatch):
    for bucket, own in tables.split_by(tables.with_buckets(answers(range(100)), 1), "bucket"):
        store.add(own, "ab", 1, bucket)
    assert texts(store, range(99, 200)) == ["99"]
    monkeypatch.setattr(tables, "open_parquet", None)
    assert texts(store, range(200, 300)) == []
