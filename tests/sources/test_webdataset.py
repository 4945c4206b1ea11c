import io
import json
import tarfile

import pyarrow as pa
import pytest

from pipeline.errors import ShardError
from tests.sources.helpers import Read, key, parquet, png, tar, write


def samples(count):
    return [member for at in range(count) for member in ((f"{at}.png", png(at)), (f"{at}.txt", f"text {at}"))]


@pytest.mark.parametrize("suffix", ["", "gz", "bz2", "xz", "zst"])
@pytest.mark.parametrize("scattered", [False, True])
def test_members_are_grouped_however_they_lie(tmp_path, suffix, scattered):
    members = samples(3)
    members = members[::2] + members[1::2] if scattered else members
    data = pa.compress(tar(members), "zstd", asbytes=True) if suffix == "zst" else tar(members, f"w:{suffix}")
    read = Read(write(tmp_path / f"a.tar.{suffix}".rstrip("."), data))
    assert read.columns == [{"key": str(at), "txt": f"text {at}"} for at in range(3)]
    assert read.fetch(slice(1, None)) == [[png(1)], [png(2)]]
    assert read.damage == []


def test_the_naming_convention(tmp_path):
    long = "d" * 120
    members = [
        ("./v1.0/a.10.png", png(0)),
        ("./v1.0/._a.2.png", b"junk"),
        ("./v1.0/a.2.PNG", png(1)),
        ("README", "no sample"),
        (f"{long}/a.png", png(2)),
        ("b.cls", "3\n"),
    ]
    path = write(tmp_path / "a.tar", tar(members))
    read = Read(path)
    assert read.column("key") == ["v1.0/a", f"{long}/a", "b"]
    assert read.fetch() == [[png(1), png(0)], [png(2)], []]
    assert read.column("cls") == [None, None, "3"]
    assert Read(path, media="10.png").fetch() == [[png(0)], [], []]
    assert Read(path, {"output.keep_media": True}).column("png") == [None, png(2), None]


def test_img2dataset_layout_with_keys_that_repeat_across_shards(tmp_path):
    for shard in range(2):
        details = {"key": "0", "url": "https://example.invalid/a.jpg", "width": 8 + shard}
        write(tmp_path / f"0000{shard}.tar", tar([("0.jpg", png(shard)), ("0.json", json.dumps(details))]))
        write(tmp_path / f"0000{shard}.parquet", parquet({"url": [details["url"]]}))
        write(tmp_path / f"0000{shard}_stats.json", '{"count": 1}')
    for uri in (tmp_path, tmp_path / "{00000..00001}.tar"):
        read = Read(uri)
        assert read.keys == [[key(0)], [key(1)]]
        assert read.columns[1] == details
        assert len({row["row_id"] for row in read.rows}) == 2


def test_links_stay_inside_the_archive(tmp_path):
    write(tmp_path / "outside.png", png(1))
    file = io.BytesIO(tar([("0.png", png(0))]))
    with tarfile.open(fileobj=file, mode="a") as archive:
        for name, kind, target in (("1.png", tarfile.LNKTYPE, "0.png"), ("2.png", tarfile.SYMTYPE, "outside.png")):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, target
            archive.addfile(link)
    assert Read(write(tmp_path / "a.tar", file.getvalue())).fetch() == [[png(0)], [png(0)], []]


def test_joined_archives_are_read_to_the_end(tmp_path):
    read = Read(write(tmp_path / "a.tar", tar(samples(1)) + tar(samples(2))))
    assert read.fetch() == [[png(0)], [png(0)], [png(1)]]


@pytest.mark.parametrize(("size", "whole"), [(4096, 2), (4200, 2), (4700, 2), (5120, 2), (5635, 2), (6144, 3)])
def test_a_cut_archive_keeps_whole_samples_only(tmp_path, size, whole):
    read = Read(write(tmp_path / "a.tar", tar(samples(4))[:size]))
    assert read.column("txt") == [f"text {at}" for at in range(whole)]
    assert read.fetch() == [[png(at)] for at in range(whole)]
    assert "a.tar is damaged" in read.damage[0]


def test_a_cut_compressed_archive_keeps_whole_samples(tmp_path):
    data = tar(samples(60), "w:gz")
    read = Read(write(tmp_path / "a.tgz", data[: len(data) // 2]))
    assert 20 < len(read.rows) < 40
    assert read.column("txt") == [f"text {at}" for at in range(len(read.rows))]
    assert read.damage


def test_samples_after_a_broken_header_are_kept(tmp_path):
    data = bytearray(tar(samples(4)))
    data[2048:2060] = b"x" * 12
    read = Read(write(tmp_path / "a.tar", bytes(data)))
    assert read.fetch() == [[png(0)], [png(2)], [png(3)]]
    assert "1 partial sample" in read.damage[0]


@pytest.mark.parametrize("content", [b"", b"<html>" * 400])
def test_another_kind_of_file_is_unreadable(tmp_path, content):
    with pytest.raises(ShardError, match="not a tar file"):
        Read(write(tmp_path / "a.tar", content))


def test_bad_members_are_error_rows(tmp_path):
    members = [("a.jpg", b"<html>"), ("b.png", png(0)), ("b.json", "{"), ("c.png", bytes(9000)), ("d.png", png(1))]
    read = Read(write(tmp_path / "s.tar", tar(members)), {"media.max_bytes": 5000})
    assert read.codes == ["undecodable", "bad_row", "too_large", None]
    assert read.errors[0].startswith("s.tar sample a: a.jpg: it is a web page")


@pytest.mark.parametrize(
    "stems",
    [
        ["Screen at 09.15.02", "Screen at 09.15.40", "Screen at 10.48.11"],
        ["2026.01.05", "2026.01.06", "2026.02.01"],
        ["Mr. Smith", "Mr. Jones", "plain"],
        ["a_jpg.rf.0A1", "a_jpg.rf.7c3", "b_jpg.rf.9e5"],
    ],
)
@pytest.mark.parametrize("captions", [False, True])
def test_names_with_dots_in_them_are_not_merged(tmp_path, stems, captions):
    members = [(f"{stem}.png", png(at)) for at, stem in enumerate(stems)]
    members += [(f"{stem}.txt", stem) for stem in stems if captions]
    read = Read(write(tmp_path / "a.tar", tar(members)))
    assert read.columns == [{"key": stem} | ({"txt": stem} if captions else {}) for stem in stems]
    assert read.fetch() == [[png(at)] for at in range(3)]
    assert read.fetch(slice(1, 2)) == [[png(1)]]


@pytest.mark.parametrize(
    ("suffixes", "count"),
    [("0.png 0.txt 1.png 1.txt", 2), ("left.png left.txt right.png right.txt", 1), ("cam.0.png cam.1.png txt", 1)],
)
def test_a_samples_views_stay_together(tmp_path, suffixes, count):
    members = [(f"{at}.{end}", png(at) if "png" in end else "Hi") for at in range(count) for end in suffixes.split()]
    assert Read(write(tmp_path / "a.tar", tar(members))).keys == [[key(at)] * 2 for at in range(count)]


def test_members_in_no_row_are_counted_and_clutter_is_not_read(tmp_path):
    others = ["0.npy", "1.npy", "LICENSE", "@eaDir/0.png/thumb.png", "./.cache/0.png", "#recycle/2.png", "._0.png"]
    read = Read(write(tmp_path / "a.tar", tar([*samples(2), *((name, png(9)) for name in others)])))
    assert read.fetch() == [[png(0)], [png(1)]]
    assert read.scans[0].skipped == {".npy": 2, "": 1, ".png": 3}


def test_a_member_that_looks_like_media_is_never_passed_over(tmp_path):
    path = write(tmp_path / "a.tar", tar([*samples(2), ("1.mp4", "clip"), ("2.pdf", "%PDF"), ("2.txt", "Hi")]))
    read = Read(path)
    assert read.codes == [None, "unsupported_media", "unsupported_media"]
    assert "1.mp4 is a video" in read.errors[0]
    assert "2.pdf is a PDF" in read.errors[1]
    chosen = Read(path, media="png")
    assert (chosen.keys[:2], chosen.scans[0].skipped) == ([[key(0)], [key(1)]], {".mp4": 1, ".pdf": 1})


def test_a_sample_that_lost_its_picture_is_not_asked_without_it(tmp_path):
    texts = [("1.txt", "a lost dog"), ("2.json", '{"prompt": "Two plus two?"}')]
    path = write(tmp_path / "a.tar", tar([*samples(1), *texts]))
    assert Read(path).codes == [None, "no_media", None]
    assert Read(path, media_optional=True).codes == [None] * 3
    assert Read(write(tmp_path / "b.tar", tar(texts))).codes == [None] * 2
