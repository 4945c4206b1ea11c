"""Which files are the input, and that the rest are counted."""

import json
import os
import subprocess
import sys
import unicodedata
from collections import Counter

import pytest

from pipeline.errors import ConfigError, MmpipeError
from pipeline.sources import discover
from pipeline.sources.discovery import files as listing
from pipeline.sources.patterns import expand_braces
from pipeline.state.folder import StateFolder
from tests.sources.helpers import Read, data_uri, jsonl, key, make_job, parquet, png, tar, write


def found(uri, previous=(), **settings):
    """The files that are read, and the counts of those left out."""
    skipped = Counter()
    shards = discover(make_job(uri, **settings).input, previous, skipped=skipped)
    return [member["name"] for shard in shards for member in shard.detail.get("members", [vars(shard)])], skipped


@pytest.fixture
def photos(tmp_path):
    names = [f"{at}.png" for at in range(4)]
    for at, name in enumerate(names):
        write(tmp_path / name, png(at))
    return names


@pytest.mark.parametrize("pattern", ["", "**/*.png", "*/*.png", "20*", "{2025,2026.01}"])
def test_a_dead_linked_folder_fails_by_name(tmp_path, pattern):
    write(tmp_path / "2025/a.png", png(0))
    (tmp_path / "2026.01").symlink_to(tmp_path / "unmounted")
    with pytest.raises(MmpipeError, match=r"2026\.01 cannot be listed") as caught:
        found(tmp_path / pattern)
    assert caught.value.exit_status == 1
    assert found(tmp_path / pattern, exclude=["2026.01"])[0] == ["2025/a.png"]


def test_what_could_hold_no_input_fails_nothing(tmp_path, photos):
    os.mkfifo(tmp_path / "pipe")
    assert found(tmp_path) == (photos, {"": 1})
    (tmp_path / "dead").symlink_to("gone")
    assert found(tmp_path / "*.png") == (photos, {})


def write_output(folder, shared=None):
    StateFolder(str(folder), shared and str(shared)).create()
    write(folder / "part-a-0123456789ab.parquet", parquet({"image": [png(1)]}))
    if shared:
        write(shared / "answers/a.pq", parquet({"key": ["k"]}))


@pytest.mark.parametrize("where", ["local", pytest.param("s3", marks=pytest.mark.s3)])
def test_other_jobs_outputs_are_read_only_when_named(tmp_path, request, where):
    write(tmp_path / "day/a.parquet", parquet({"image": [png(0)]}))
    write_output(tmp_path / "captions", tmp_path / "cache")
    write_output(tmp_path / "labels")
    root, part = str(tmp_path), "part-a-0123456789ab.parquet"
    if where == "s3":
        store = request.getfixturevalue("store")
        root = f"{store.uri}/outputs"
        for path in filter(os.path.isfile, tmp_path.rglob("*")):
            name = f"outputs/{path.relative_to(tmp_path)}"
            store.client().put_object(Bucket=store.bucket, Key=name, Body=path.read_bytes())
    for pattern in ("", "**/*.parquet", "*/*.parquet", "*"):
        names, skipped = found(f"{root}/{pattern}")
        assert (names, skipped[".parquet"]) == (["day/a.parquet"], 2)
    assert found(f"{root}/labels") == found(f"{root}/labels/*.parquet") == ([part], {})
    for pattern in ("{captions,labels}", "{captions,labels}/*.parquet"):
        assert found(f"{root}/{pattern}")[0] == [f"captions/{part}", f"labels/{part}"]
    with pytest.raises(ConfigError, match="only the output of other jobs"):
        found(root, exclude=["day"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("favourites.csv", "image,stars\n1.png,5\n"),
        ("settings.json", '{"prompt": "Describe it.", "size": 4}'),
        ("export.json", '{"url": "https://example.invalid/album"}'),
        ("notes.csv", "day,weather\nMonday,rain\n"),
        ("upload.jsonl", ""),
        ("backup.zip", "PK"),
    ],
)
def test_a_stray_file_does_not_replace_the_photos(tmp_path, photos, name, content):
    before = discover(make_job(tmp_path).input)
    suffix = write(tmp_path / name, content).suffix
    assert found(tmp_path) == found(tmp_path, before) == (photos, {suffix: 1})


@pytest.mark.parametrize(
    ("name", "content", "left_out"),
    [
        ("labels.csv", "image\n0.png\n./1.png\n2.png\n", 1),
        ("questions.jsonl", jsonl([{"image": "1.png", "question": "Why?"}]), 3),
        ("older.parquet", parquet({"image": [png(9)]}), 4),
        ("older.tar", tar([("0.png", png(9))]), 4),
    ],
    ids=["most", "questions", "embedded", "tar"],
)
def test_a_table_is_the_input_unless_the_photos_were(tmp_path, photos, name, content, left_out):
    before = discover(make_job(tmp_path).input)
    suffix = write(tmp_path / name, content).suffix
    assert found(tmp_path) == ([name], {".png": left_out})
    assert found(tmp_path, before) == found(tmp_path, format="folder") == (photos, {suffix: 1})


def test_a_table_that_was_the_input_stays_so(tmp_path, photos):
    write(tmp_path / "few.csv", "image\n1.png\n")
    before = discover(make_job(tmp_path, format="csv").input)
    assert found(tmp_path, before) == (["few.csv"], {".png": 3})


def test_json_beside_other_tables_is_read_if_it_holds_rows_like_theirs(tmp_path):
    rows = [{"image": data_uri(at)} for at in range(4)]
    write(tmp_path / "first.jsonl", jsonl(rows[:2]))
    write(tmp_path / "first.json", json.dumps(rows[:2]))
    write(tmp_path / "second.json", json.dumps([row | {"by": "Ann"} for row in rows[2:]], indent=2))
    write(tmp_path / "croissant.json", '{"name": "set", "url": "https://example.invalid/set"}')
    assert Read(tmp_path).keys == [[key(at)] for at in range(4)]
    assert found(tmp_path)[1] == {".json": 2}


def test_files_in_no_row_are_counted_and_clutter_is_not_read(tmp_path, photos):
    for folder in ("@eaDir/0.png", "#recycle", "a/$RECYCLE.BIN/S-1", ".thumbnails", "@Recycle", "__MACOSX"):
        write(tmp_path / folder / "copy.png", png(9))
    for name in ("0.txt", "README.md", "a/b.CR2", "a/c.cr2", "report.pdf", "Thumbs.db", ".DS_Store"):
        write(tmp_path / name, "text")
    assert found(tmp_path) == (photos, {".md": 1, ".cr2": 2, ".pdf": 1})


def test_a_clip_that_shares_a_photos_name_is_an_error_row(tmp_path, photos):
    write(tmp_path / "1.MOV", b"\0\0\0\x14ftypqt  ")
    write(tmp_path / "2.png.pdf", b"%PDF-1.7")
    read = Read(tmp_path)
    assert read.codes == [None] * 4 + ["unsupported_media"] * 2
    assert "1.MOV is a video" in read.errors[0]
    assert "2.png.pdf is a PDF" in read.errors[1]


def test_a_metadata_rows_other_pictures_belong_to_it(tmp_path):
    for at, name in enumerate(["a", "b", "masks/a", "view1", "view2", "loose"]):
        write(tmp_path / f"train/{name}.png", png(at))
    rows = [
        {"file_name": "a.png", "mask_file_name": "masks/a.png", "like": "b.png"},
        {"file_name": "b.png", "views": ["view1.png", "./view2.png"]},
    ]
    write(tmp_path / "train/metadata.jsonl", jsonl(rows))
    read = Read(tmp_path)
    assert read.fetch() == [[png(0), png(2)], [png(1), png(3), png(4)], [png(5)]]
    assert found(tmp_path)[1] == {}
    assert Read(tmp_path, media=["image"]).fetch() == [[png(0)], [png(1)], [png(5)]]
    write(tmp_path / "train/masks/a.png", png(9) + b"\0")
    assert Read(tmp_path).shards[0].version != read.shards[0].version


def test_a_second_picture_that_is_missing_is_an_error(tmp_path):
    write(tmp_path / "a.png", png(0))
    write(tmp_path / "metadata.csv", "file_name,mask_file_name,original_filename\na.png,gone.png,IMG_1.jpg\n")
    (error,) = Read(tmp_path).errors
    assert "gone.png: the file does not exist" in error


@pytest.mark.parametrize(("stored", "written"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_names_match_in_either_normal_form(tmp_path, stored, written):
    on_disk, elsewhere = (unicodedata.normalize(form, "café") for form in (stored, written))
    write(tmp_path / f"{on_disk}.png", png(0))
    write(tmp_path / f"{elsewhere}.json", '{"stars": 5}')
    assert Read(tmp_path).column("stars") == [5]
    write(tmp_path / "metadata.csv", f"file_name,title\n{elsewhere}.png,One\n{on_disk}.png,Two\n")
    read = Read(tmp_path)
    assert (read.column("title"), read.column("stars"), read.keys) == (["One", "Two"], [5, 5], [[key(0)]] * 2)
    read = Read(write(tmp_path / "a.tar", tar([(f"{on_disk}.png", png(0)), (f"{elsewhere}.txt", "Hi")])))
    assert (read.column("txt"), read.fetch()) == (["Hi"], [[png(0)]])


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("{8..10}", "8 9 10"),
        ("{10..08}", "10 09 08"),
        ("a{,b}{0..1}", "a0 a1 ab0 ab1"),
        ("{a,{b,c}}", "a b c"),
        ("${a,b}\\{x}", "$a\\{x} $b\\{x}"),
    ],
)
def test_braces(pattern, expected):
    assert list(expand_braces(pattern)) == expected.split()


def test_braces_may_name_a_few_folders_among_many_that_are_absent(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MOST_MISSING", 3)
    write(tmp_path / "8/a.png", png(0))
    write(tmp_path / "8.png", png(0))
    assert found(tmp_path / "{0..9}")[0] == ["8/a.png"]
    with pytest.raises(ConfigError, match=r"do not exist, starting with 0\.png"):
        found(tmp_path / "{0..9}.png")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{000000..999998}.parquet", "do not exist"),
        ("part-{000000..999998}.parquet", "do not exist"),
        ("{000000..999998}/*.parquet", "over 50,000 globs"),
        ("{00000..49999}/*.parquet", "matches no file"),
        ("{0..999}{0..999}{0..999}.tar", "over a million"),
        ("{a," * 2000 + "}" * 2000, "nest too deeply"),
    ],
    ids=range(6),
)
def test_huge_patterns_are_refused_within_a_cap_on_memory_and_time(tmp_path, pattern, message):
    write(tmp_path / "part-000000.parquet", parquet({"image": [png(0)]}))
    capped = ["bash", "-c", 'ulimit -t 20 -d 600000 && exec "$@"', "-"]
    command = [*capped, sys.executable, "-m", "pipeline", "peek", "--input", f"{tmp_path}/{pattern}"]
    # Each thread's stack counts as memory.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr[-500:]
