"""Exports for training runs, read back as those read them."""

import base64
import datetime
import io
import json
import tarfile

import pyarrow as pa
import pytest
import webdataset

from pipeline.cli import main
from pipeline.errors import ConfigError, MmpipeError
from pipeline.report.training import export_jsonl, export_webdataset
from tests.report.cases import TASKS, reply, write_input
from tests.support.jobs import picture, write_shard

pytestmark = pytest.mark.slow


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))


def sample(key, number):
    members = {"png": picture(number), "json": b'{ "number":  %d }' % number, "txt": b"old\r\n", "depth.npy": b"\x93\0"}
    return {f"{key}.{suffix}": data for suffix, data in members.items()}


def read_back(folder):
    return list(webdataset.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=False))


def members_of(read):
    return {f"{read['__key__']}.{suffix}": data for suffix, data in read.items() if not suffix.startswith("__")}


@pytest.fixture
def tars(tmp_path, begin):
    """The members of the second lie apart, and its first key is also the last of the first."""
    write_tar(tmp_path / "in/a.tar", sample("x/one", 1) | sample("x/two", 2) | sample("x/three", 3) | sample("k", 5))
    scattered = sorted((sample("k", 7) | sample("last", 4)).items(), key=lambda member: member[0].partition(".")[2])
    write_tar(tmp_path / "in/b.tar.gz", dict(scattered), "w:gz")
    return begin(tasks=TASKS).index().answer(reply).finish()


def test_the_chosen_samples_keep_every_member_and_gain_their_answers(tars, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    where = "tasks.kind == 'odd' and caption and kind_info.probabilities.odd > 0.7"
    assert main(["export", tars.uri, str(tmp_path / "kept"), "--format", "webdataset", "--where", where]) == 0
    assert "Wrote 3 answers and 0 errors" in (printed := capsys.readouterr().out) and "Left out 3 rows" in printed
    for read, number in zip(read_back(tmp_path / "kept"), [1, 5, 7], strict=True):
        assert sample(read["__key__"], number).items() < members_of(read).items()
        decoded = webdataset.autodecode.Decoder([], only=["caption.txt", "answers.json"])(read)
        assert decoded["caption.txt"] == decoded["answers.json"]["caption"] == f"Picture number{number}"
        assert decoded["answers.json"]["kind_info"]["probabilities"] == {"odd": 0.75, "even": 0.25, "none": 0}


def test_a_second_export_replaces_the_first_and_nothing_else(tars, tmp_path):
    counts = export_webdataset(tars.uri, str(tmp_path / "kept"))
    errors = [json.loads(read["answers.json"])["error"] for read in read_back(tmp_path / "kept")]
    assert (counts["answered"], counts["failed"], len(errors), errors[2]["code"]) == (5, 1, 6, "refused")
    (tmp_path / "kept/notes.txt").write_text("mine")
    assert export_webdataset(tars.uri, str(tmp_path / "kept"), "number > 100")["left_out"] == 6
    assert [path.name for path in (tmp_path / "kept").iterdir()] == ["notes.txt"]


def test_no_answer_is_written_beside_another_picture(tars, tmp_path):
    write_tar(tmp_path / "in/a.tar", sample("x/one", 9) | sample("x/two", 2) | sample("x/three", 3) | sample("k", 5))
    with pytest.raises(MmpipeError, match=r"a\.tar#0 cannot be read from the input again .*changed"):
        export_webdataset(tars.uri, str(tmp_path / "kept"))
    assert not (tmp_path / "kept").exists()


def test_names_with_dots_and_members_that_are_taken(tmp_path, begin):
    members = {"Screen at 09.15.02.png": picture(1), "b.png": picture(2), "b.caption.txt": b"theirs"}
    write_tar(tmp_path / "in/a.tar", members)
    export_webdataset(begin().index().answer(lambda *_: {"text": "ours"}).uri, str(tmp_path / "kept"))
    first, second = read_back(tmp_path / "kept")
    assert (first["__key__"], first["png"]) == ("Screen at 09_15_02", picture(1))
    assert (second["caption.txt"], second["new.caption.txt"]) == (b"theirs", b"ours")


def test_rows_of_a_table_become_samples(tmp_path, begin):
    write_input(tmp_path)
    job = begin(tasks=TASKS).index().answer(reply)
    export_webdataset(job.uri, str(tmp_path / "kept"), "source == 'c.parquet'")
    six, broken, one = read_back(tmp_path / "kept")
    assert (six["png"], json.loads(six["json"]), one["bmp"]) == (picture(6), {"number": 6}, picture(1, "BMP"))
    assert json.loads(broken["answers.json"])["error"]["code"] == "undecodable"


def test_json_lines_hold_every_column_and_every_other_row_is_counted(tmp_path, begin):
    columns = {"day": [datetime.date(2024, 2, 29)] * 5, "hash": [b"\xff\0"] * 5, "score": [float("nan")] * 5}
    write_shard(tmp_path / "in/a.parquet", [1, 2, 4, 5, 6], size=pa.array([9, 1, None, 9, 9]), **columns)
    job = begin(tasks=TASKS).index().answer(lambda task, row: row["input.number"] != 6 and reply(task, row))
    counts = export_jsonl(job.uri, str(tmp_path / "rows.jsonl"), "size > 5")
    assert [counts[name] for name in ("answered", "left_out", "undecided", "waiting")] == [2, 1, 1, 1]
    assert counts["problem"].startswith("a.parquet#2: --where failed")
    one, five = map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines())
    assert (one["day"], base64.urlsafe_b64decode(one["hash"]), one["score"]) == ("2024-02-29", b"\xff\0", None)
    assert (five["row_id"], five["caption"], five["kind"]) == ("a.parquet#3", "Picture number5", "odd")


def test_mistakes_are_refused_before_anything_is_written(tars, tmp_path):
    for folder, where, message in [
        ("kept", "captoin", "did you mean 'caption'"),
        ("kept", "tasks.knid == 'odd'", "did you mean 'kind'"),
        ("kept", "tasks.kind == 'Odd'", "not one of its choices"),
        ("kept", "kind in ['odd', 'Even']", "compares kind with 'Even'.*did you mean 'even'"),
        ("kept", "kind_info.probabilities.od > 0.5", "has no field 'od'"),
        ("kept", "kind ==", "--where is not"),
        ("kept", "kind > 1", "for any row"),
        ("in", None, "holds the job's input"),
        ("out", None, "read as Parquet"),
    ]:
        with pytest.raises(ConfigError, match=message):
            export_webdataset(tars.uri, str(tmp_path / folder), where)
    assert not list(tmp_path.glob("*/mmpipe-*"))
