import dataclasses
import gzip
import json
import os
import shutil

import pyarrow as pa
import pytest

from pipeline.errors import ConfigError, ShardError
from pipeline.io import storage
from pipeline.planning.resolved import scan_settings
from pipeline.sources import base, discover, discovery
from pipeline.stages.scan import rescan_rows, scan_batches, scan_shard
from tests.sources.helpers import Read, data_uri, jsonl, key, make_job, parquet, png, write


def stored(shards):
    """As they come back from a run's state."""
    return [dataclasses.replace(shard, uri="", detail=json.loads(json.dumps(shard.detail))) for shard in shards]


def names(uri, **settings):
    return [shard.name for shard in discover(make_job(uri, **settings).input)]


@pytest.fixture
def tree(tmp_path):
    for name in ("a/08.jsonl", "a/09.jsonl", "a/10.jsonl", "b/c/08.jsonl", "_state/x.jsonl", ".trash/x.jsonl"):
        write(tmp_path / "[data]" / name, jsonl([{"prompt": name}]))
    write(tmp_path / "[data]/README.md", "About")
    write(tmp_path / "[data]/dataset_info.json", "{}")
    return tmp_path / "[data]"


@pytest.mark.parametrize(
    ("pattern", "exclude", "expected"),
    [
        ("", [], "a/08 a/09 a/10 b/c/08"),
        ("a/09.jsonl", [], "09"),
        ("a/0?.jsonl", [], "08 09"),
        ("**/08.jsonl", [], "a/08 b/c/08"),
        ("a/{09..10}.jsonl", [], "09 10"),
        ("{a,b/c}/08.*", [], "a/08 b/c/08"),
        ("b*", [], "b/c/08"),
        ("", ["08.jsonl"], "a/09 a/10"),
        ("", ["b/", "a/{08,10}.*"], "a/09"),
    ],
)
def test_files_folders_and_patterns(tree, pattern, exclude, expected):
    assert names(tree / pattern, exclude=exclude) == [f"{name}.jsonl" for name in expected.split()]


@pytest.mark.parametrize("pattern", ["nothing", "*.parquet", "a/{1..3}.tar", "README.md", "a/{0..99999999}.tar"])
def test_an_input_that_matches_nothing_is_refused(tree, pattern):
    with pytest.raises(ConfigError):
        names(tree / pattern)


def test_a_file_list_replaces_the_listing(tree):
    elsewhere = write(tree.parent / "other/x.jsonl", jsonl([{"prompt": "far"}]))
    listed = write(
        tree / "files.txt", f"\ufeff# tonight\r\na/10.jsonl\r\n\r\n{elsewhere}\r\n./a/08.jsonl\r\na/10.jsonl"
    )
    assert Read(listed).column("prompt") == ["a/10.jsonl", "far", "a/08.jsonl"]


def test_a_named_shard_that_is_missing_fails_alone(tree):
    job = make_job(tree / "a/{10..11}.jsonl")
    present, missing = discover(job.input)
    assert len(scan_shard(present, job).table) == 1
    with pytest.raises(ShardError, match=r"11\.jsonl cannot be read: it does not exist"):
        scan_shard(missing, job)


def test_a_list_of_pictures_is_a_table(tmp_path):
    write(tmp_path / "a b.png", png(0))
    read = Read(write(tmp_path / "photos.txt", "# mine\na b.png\ngone.png\n"))
    assert (read.keys, read.codes) == ([[key(0)], []], [None, "missing_file"])


def test_the_format_can_be_named(tmp_path):
    write(tmp_path / "part.dat", "prompt\nHi\n")
    assert Read(tmp_path, format="csv").columns == [{"prompt": "Hi"}]


def test_the_output_is_not_input(tmp_path):
    write(tmp_path / "0.png", png(0))
    write(tmp_path / "out/part.parquet", parquet({"file_name": ["0.png"]}))
    config = make_job(tmp_path).input
    assert [shard.format for shard in discover(config, skip=[str(tmp_path / "out")])] == ["folder"]
    with pytest.raises(ConfigError, match="folder of its own"):
        discover(config, skip=[str(tmp_path)])


def test_a_table_among_pictures_is_the_input_only_if_it_points_at_them(tmp_path):
    write(tmp_path / "pictures/0.png", png(0))
    write(tmp_path / "notes.csv", "day,weather\nMonday,rain\n")
    assert names(tmp_path) == ["folder-000000"]
    write(tmp_path / "rows.csv", "image\npictures/0.png\n")
    assert names(tmp_path) == ["rows.csv"]


def test_a_folder_with_sidecars(tmp_path):
    write(tmp_path / "_DSC1.JPG", png(0))
    write(tmp_path / "_DSC1.TXT", "Café\r\n".encode("utf-16"))
    write(tmp_path / "b/x.v2.png", png(1))
    write(tmp_path / "b/x.v2.png.json", '{"stars": 5}')
    write(tmp_path / "b/._x.v2.png", b"junk")
    write(tmp_path / "c", png(2))
    write(tmp_path / os.fsdecode(b"d\xe9.png"), png(3))
    (tmp_path / "b/loop").symlink_to(tmp_path)
    (tmp_path / "dead.png").symlink_to("gone")
    read = Read(tmp_path)
    assert read.fetch() == [[png(0)], [png(1)], [png(2)], [], [png(3)]]
    assert read.columns[:2] == [
        {"file_name": "_DSC1.JPG", "caption": "Café", "stars": None},
        {"file_name": "b/x.v2.png", "caption": None, "stars": 5},
    ]
    assert read.codes[3] == "missing_file"
    assert Read(tmp_path / "*.JPG").column("caption") == ["Café"]


METADATA = {"file_name": ["./0.png", "gone.png", "0.png"], "prompt": ["One?", "Lost?", "Two?"]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.parquet", parquet(METADATA)),
        ("metadata.jsonl", jsonl(pa.table(METADATA).to_pylist())),
        ("metadata.csv", "file_name;prompt\n./0.png;One?\ngone.png;Lost?\n0.png;Two?\n"),
    ],
    ids=["parquet", "jsonl", "csv"],
)
def test_neither_pictures_nor_metadata_rows_are_lost(tmp_path, name, content):
    write(tmp_path / "train/0.png", png(0))
    write(tmp_path / "train/1.png", png(1))
    write(tmp_path / "train" / name, content)
    read = Read(tmp_path)
    assert read.column("prompt") == ["One?", "Two?", None, "Lost?"]
    assert read.fetch() == [[png(0)], [png(0)], [png(1)], []]
    assert read.codes == [None, None, None, "missing_file"]
    assert len({row["row_id"] for row in read.rows}) == 4


def test_metadata_keeps_its_types(tmp_path):
    write(tmp_path / "0.png", png(0))
    write(tmp_path / "metadata.parquet", parquet({"file_name": ["0.png"], "n": pa.array([1], pa.int8())}))
    assert Read(tmp_path).scans[0].table["input.n"].type == pa.int8()


def test_a_new_file_never_shifts_old_bundles(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "BUNDLE_FILES", 2)
    for name in "bcde":
        write(tmp_path / f"{name}.png", png(0))
    write(tmp_path / "metadata.csv", "file_name,title\nb.png,B\n")
    config = make_job(tmp_path).input
    first = discover(config)
    write(tmp_path / "a.png", png(1))
    write(tmp_path / "metadata.csv", "file_name,title\na.png,A\nb.png,B\n")
    write(tmp_path / "e.txt", "a new caption")
    second = discover(config, stored(first))
    assert [[member["name"][0] for member in shard.detail["members"]] for shard in second] == [
        ["b", "c"],
        ["d", "e"],
        ["a"],
    ]
    assert [new.version == old.version for new, old in zip(second, first, strict=False)] == [True, False]


def test_many_tiny_tables_are_bundled(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "MANY_FILES", 3)
    for at in range(4):
        write(tmp_path / f"{at}.parquet", parquet({"image": [png(at), png(at + 10)], f"only{at}": [at, at]}))
    write(tmp_path / "2.parquet", b"broken")
    read = Read(tmp_path)
    assert len(read.shards) == 1
    assert read.fetch(slice(1, None, 2)) == [[png(10)], [png(11)], [png(13)]]
    assert read.column("only1") == [None, None, 1, 1, None, None]
    assert read.damage[0].startswith("2.parquet cannot be read")


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.csv", "a.json", "a.jsonl.gz"])
def test_a_huge_file_is_split_without_changing_its_rows(tmp_path, monkeypatch, name):
    rows = [{"title": f"é\n{at}", "image": data_uri(at) if at != 20 else "gone.png"} for at in range(23)]
    content = {
        "a.parquet": parquet(pa.Table.from_pylist(rows), row_group_size=9),
        "a.jsonl": "\ufeff" + jsonl(rows).replace("\n", "\r\n\r\n"),
        "a.json": json.dumps(rows, indent=1),
        "a.jsonl.gz": gzip.compress(jsonl(rows).encode()),
        "a.csv": "Title\ntitle;image\n" + "".join(f'"{row["title"]}";"{row["image"]}"\n\n' for row in rows),
    }
    path = write(tmp_path / name, content[name])
    whole = Read(path)
    monkeypatch.setattr(base, "SHARD_ROWS", 5)
    monkeypatch.setattr(base, "SHARD_BYTES", 100_000)
    pieces = Read(path)
    assert len(pieces.shards) == 5
    assert pieces.column("title") == [row["title"] for row in rows]
    assert [row["row_id"] for row in pieces.rows] == [row["row_id"] for row in whole.rows]
    assert (pieces.fetch(), pieces.errors) == (whole.fetch(), whole.errors)
    monkeypatch.setattr(storage, "open_file", lambda *_: pytest.fail("an unchanged file was opened"))
    assert discover(pieces.job.input, stored(pieces.shards)) == pieces.shards


def test_ids_and_settings_survive_a_move(tree):
    before, after = Read(tree), Read(shutil.copytree(tree, tree.parent / "moved"))
    assert before.rows == after.rows
    assert json.loads(json.dumps(scan_settings(before.job))) == scan_settings(after.job)
    for change in ({"media.background": "black"}, {"dedupe.by": "bytes"}, {"input.sample": 0.5}):
        assert scan_settings(make_job(tree, change)) != scan_settings(before.job)


def test_batches_are_lazy_and_report_damage_last(tmp_path):
    job = make_job(write(tmp_path / "a.json", json.dumps([{"prompt": at} for at in range(100)])[:-1]))
    (shard,) = discover(job.input)
    assert scan_shard(shard, job, limit=3).table["input.prompt"].to_pylist() == [0, 1, 2]
    batches = scan_batches(shard, job)
    assert [len(next(batches)), len(next(batches))] == [64, 36]
    with pytest.raises(ShardError, match="cut short"):
        next(batches)


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_a_rescan_reads_only_the_rows_asked_for(tmp_path, name):
    rows = [{"id": at, "image": f"{at}.png", "prompt": "Hi", "score": "?" if at == 3 else "1"} for at in range(4)]
    path = write(tmp_path / name, parquet(pa.Table.from_pylist(rows)) if name == "a.parquet" else jsonl(rows))
    write(tmp_path / "0.png", png(0))
    before = Read(path, id="id", filter="score > 0")
    assert [row["error"] and row["error"]["transient"] for row in before.rows] == [None, True, True, False]
    write(tmp_path / "1.png", png(1))
    write(tmp_path / "3.png", png(3))
    expected = Read(path, id="id", filter="score > 0").scans[0].table
    write(tmp_path / "0.png", png(9))
    assert rescan_rows(before.shards[0], before.job, before.scans[0].table, [1, 2, 3], None).equals(expected)
