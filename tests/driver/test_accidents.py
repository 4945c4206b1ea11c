"""Finished output and stored answers outlive accidents: a partial input, a damaged file, a failed run."""

import errno
import json
import os
import shutil
import tarfile
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline.cli import main
from pipeline.driver import flow
from pipeline.driver.prune import prune
from pipeline.io import storage
from pipeline.report.status import read_status
from pipeline.sources import base
from pipeline.stages import index
from tests.support.jobs import picture, read_output, save_job, write_shard

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("here")]


@pytest.fixture
def finished(job):
    """The rows of four shards of two."""
    for at, name in enumerate("abcd"):
        write_shard(Path(f"in/{name}.parquet"), [2 * at, 2 * at + 1])
    assert pipeline.run(job).requests_generated == 8
    return read_output("out")


@pytest.fixture
def photos(job):
    for number in range(6):
        Path(f"in/{number}.png").write_bytes(picture(number))
    pipeline.run(job)
    return read_output("out")


def write_lines(path, count):
    Path(path).write_text("".join(json.dumps({"prompt": f"{path} {row}?"}) + "\n" for row in range(count)))


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def hide(*names):
    Path("away").mkdir(exist_ok=True)
    for name in names:
        Path("in", name).rename(Path("away", name))


def bring_back():
    for path in Path("away").iterdir():
        path.rename(Path("in", path.name))


def test_removed_input_leaves_the_output_and_is_counted(job, finished):
    hide("a.parquet")
    write_shard(Path("in/b.parquet"), [2])
    assert pipeline.plan(job).rows_removed == 3 and read_output("out") == finished
    summary = pipeline.run(job)
    assert (summary.rows, summary.rows_removed, summary.failure) == (5, 3, None) and "3 removed" in str(summary)
    assert [row["number"] for row in read_output("out")] == [2, 4, 5, 6, 7]
    assert read_status("out", 0).state == "finished" and pipeline.run(job).rows_removed == 0


@pytest.mark.parametrize("allowing", [{"output.max_removed": 1}, {"run.update": True}])
@pytest.mark.parametrize("accident", ["a partial listing", "short shards", "no manifest"])
def test_removing_most_rows_needs_leave(job, finished, accident, allowing):
    if accident == "short shards":
        hide("a.parquet", "b.parquet")
        write_shard(Path("in/c.parquet"), [4])
        write_shard(Path("in/d.parquet"), [6])
    else:
        hide("a.parquet", "b.parquet", "c.parquet")
    if accident == "no manifest":
        Path("out/_state/manifest.pq").unlink()
    for _ in range(2):
        with pytest.raises(pipeline.ConfigError, match=r"remove 6 of the output's 8 rows.*output\.max_removed"):
            pipeline.run(job)
    assert read_output("out") == finished and Path("out/_SUCCESS").exists()
    assert pipeline.run(job, set=allowing).rows_removed == 6 and len(read_output("out")) == 2


@pytest.mark.parametrize(("name", "text"), [("stray.json", '{"prompt": "Hello?"}'), ("upload.parquet", "")])
def test_a_stray_file_alone_replaces_nothing(job, finished, name, text):
    hide(*os.listdir("in"))
    Path("in", name).write_text(text)
    with pytest.raises(pipeline.ConfigError):
        pipeline.run(job)
    assert read_output("out") == finished


def test_a_dead_linked_folder_removes_nothing(job, finished):
    write_shard(Path("mounted/e.parquet"), [9])
    Path("in/more").symlink_to(Path("mounted").absolute())
    pipeline.run(job)
    Path("mounted").rename("unmounted")
    with pytest.raises(pipeline.MmpipeError, match="more"):
        pipeline.run(job)
    assert len(read_output("out")) == 9


def test_two_outputs_inside_one_input_stay_their_size(job):
    write_shard(Path("in/a.parquet"), [1, 2])
    assert [pipeline.run(job, output=f"in/{name}").rows for name in ("one", "two") * 2] == [2] * 4


def test_files_and_members_that_are_in_no_row_are_counted_by_every_run(job):
    Path("1.png").write_bytes(picture(1))
    Path("model.bin").write_bytes(b"\0\1")
    with tarfile.open("in/a.tar", "w") as tar:
        for name in ("1.png", "model.bin"):
            tar.add(name)
    for name in ("in/b.bin", "in/c.psd"):
        Path(name).write_bytes(b"\0\1")
    for totals in (pipeline.plan(job), pipeline.run(job), pipeline.run(job)):
        assert totals.files_skipped == {".bin": 2, ".psd": 1} and "2 .bin, 1 .psd" in str(totals)


def test_another_format_removes_nothing_whatever_share_is_allowed(job, photos):
    Path("in/favourites.csv").write_text("image\n1.png\n")
    with pytest.raises(pipeline.ConfigError, match=r"read as folder and now looks like csv \(favourites\.csv\)"):
        pipeline.run(job, set={"output.max_removed": 1, "input.format": "csv"})
    assert read_output("out") == photos


@pytest.mark.parametrize("failure", ["a shard", "the engine"])
def test_a_run_that_fails_removes_nothing(job, finished, failure, monkeypatch):
    hide("a.parquet")
    write_shard(Path("in/b.parquet"), [2])
    write_shard(Path("in/e.parquet"), [9])
    whole = Path("in/e.parquet").read_bytes()
    with monkeypatch.context() as patch:
        if failure == "a shard":
            cut(Path("in/e.parquet"))
            summary = pipeline.run(job, set={"run.wave_shards": 1})
            assert summary.failure and summary.rows_removed == 0
        else:
            patch.setattr("tests.support.stand_in.StandIn.start", None)
            with pytest.raises(TypeError):
                pipeline.run(job, set={"run.wave_shards": 1})
    assert read_output("out") == finished and read_status("out", 0).state == "failed"
    Path("in/e.parquet").write_bytes(whole)
    assert pipeline.run(job).rows_removed == 3
    assert [row["number"] for row in read_output("out")] == [2, 4, 5, 6, 7, 9]


def test_photos_that_come_back_after_a_failed_run_keep_their_files(job, photos, monkeypatch):
    hide("0.png", "1.png")
    Path("in/9.png").write_bytes(picture(9))
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("tests.support.stand_in.StandIn.start", None)
        pipeline.run(job)
    bring_back()
    summary = pipeline.run(job)
    assert (summary.rows_removed, summary.requests_generated) == (0, 1) and read_output("out")[:-1] == photos


def test_pictures_that_a_folders_metadata_lists_may_come_late_but_not_vanish(job):
    Path("in/metadata.csv").write_text("file_name,title\n" + "".join(f"{row}.png,x\n" for row in range(4)))
    for numbers in ([0], [1, 2, 3]):
        for number in numbers:
            Path(f"in/{number}.png").write_bytes(picture(number))
        summary = pipeline.run(job)
    assert (summary.rows, summary.rows_failed, summary.rows_removed, len(read_output("out"))) == (4, 0, 0, 4)
    hide("0.png", "1.png", "2.png")
    with pytest.raises(pipeline.ConfigError, match="remove 3 of the output's 4 rows"):
        pipeline.run(job)


def test_a_file_that_grows_into_several_shards_loses_no_row(job, monkeypatch):
    job["tasks"] = {"reply": {}}
    write_lines("in/a.jsonl", 4)
    pipeline.run(job)
    monkeypatch.setattr(base, "SHARD_BYTES", 100)
    write_lines("in/a.jsonl", 12)
    summary = pipeline.run(job, set={"run.wave_shards": 1})
    assert summary.shards > 2 and (summary.rows_removed, summary.requests_generated) == (0, 8)
    assert [row["source_row"] for row in read_output("out")] == list(range(12))


@pytest.mark.parametrize("accident", ["an empty upload", "a short read"])
def test_a_shard_that_comes_back_short_shrinks_nothing_and_is_read_again(job, accident, monkeypatch):
    job["tasks"] = {"reply": {}}
    write_lines("in/a.jsonl", 20)
    write_lines("in/b.jsonl", 40)
    pipeline.run(job)
    before, scan = read_output("out"), index.scan_shard
    with monkeypatch.context() as patch:
        if accident == "a short read":
            shutil.rmtree("out/_state/index")
            patch.setattr(index, "scan_shard", lambda shard, job, **_: scan(shard, job, limit=15))
        else:
            write_lines("in/a.jsonl", 0)
        for _ in range(2):
            assert "a.jsonl" in pipeline.run(job).shards_failed and read_output("out") == before
    if accident == "an empty upload":
        write_lines("in/a.jsonl", 20)
    summary = pipeline.run(job)
    assert (summary.failure, summary.requests_generated) == (None, 0) and read_output("out") == before


def test_a_damaged_shard_shrinks_nothing_and_is_read_again_under_the_same_version(job):
    job["tasks"] = {"reply": {}}
    path = Path("in/a.json")
    path.write_text(json.dumps([{"prompt": f"{row}?"} for row in range(10)]))
    pipeline.run(job)
    before, whole = read_output("out"), path.read_bytes()
    path.write_bytes(whole[:100].ljust(len(whole)))
    times = (path.stat().st_atime_ns, path.stat().st_mtime_ns)
    assert "a.json" in pipeline.run(job).shards_failed and read_output("out") == before
    path.write_bytes(whole)
    os.utime(path, ns=times)
    assert pipeline.run(job).failure is None and read_output("out") == before


def test_a_shard_with_no_column_of_its_own_sits_beside_one_with_some(job):
    write_shard(Path("in/a.parquet"), [1])
    pq.write_table(pa.table({"image": [picture(2), b"bad"]}), "in/b.parquet")
    assert pipeline.run(job).failure is None
    assert [row["number"] for row in read_output("out")] == [1, None, None]
    next(Path("out").glob("part-b*")).unlink()
    assert read_status("out", 0).rows_answered == 2


@pytest.mark.parametrize("where", ["pipeline.driver.flow.discover", "pipeline.driver.waves.Waves.answer"])
def test_exit_status_1_replaces_the_last_verdict(tmp_path, job, finished, where, monkeypatch, capsys):
    def fail(*_):
        raise pipeline.MmpipeError("The store is away.")

    monkeypatch.setattr(where, fail)
    assert main(["run", str(save_job(tmp_path, job)), "--json"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert printed["error"] == "The store is away." and printed["requests_generated"] == 0
    assert json.loads(Path("out/_summary.json").read_text()) == printed
    assert not Path("out/_SUCCESS").exists() and read_output("out") == finished


def test_a_full_disk_leaves_no_verdict_and_no_lease_in_the_way(job, finished, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_shard(Path("in/e.parquet"), [9])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(flow.Planner, "review", lambda _: patch.setattr(os, "fsync", fail))
        pipeline.run(job)
    assert not Path("out/_SUCCESS").exists() and not Path("out/_summary.json").exists()
    assert pipeline.run(job).requests_generated == 1


@pytest.mark.parametrize("harm", [cut, lambda path: path.write_bytes(b""), Path.unlink], ids=["cut", "empty", "gone"])
@pytest.mark.parametrize(
    "pattern", ["*.parquet", *(f"_state/{name}" for name in ("answers/*", "index/*", "m*", "c*", "f*", "lease/*"))]
)
def test_a_damaged_file_is_made_again(job, finished, pattern, harm, capsys):
    paths = list(Path("out").glob(pattern))
    for path in paths:
        harm(path)
    if pattern == "*.parquet":
        assert read_status("out", 0).state == "unfinished"
    write_shard(Path("in/e.parquet"), [0], note=["a new column, so every file is written again"])
    summary = pipeline.run(job)
    assert (summary.failure, summary.requests_generated) == (None, 8 * ("answers" in pattern))
    assert [row["number"] for row in read_output("out")] == [*range(8), 0]
    assert read_status("out", 0).state == "finished"
    if harm is not Path.unlink and paths[0].suffix != ".json":
        said = capsys.readouterr().err
        assert all(path.name in said for path in paths)


def test_a_run_with_no_new_input_mends_its_files_and_its_index(job, finished):
    tables = set(os.listdir("out/_state/index"))
    Path("out/_state/index", min(tables)).unlink()
    cut(next(Path("out").glob("*.parquet")))
    assert pipeline.run(job).requests_generated == 0
    assert set(os.listdir("out/_state/index")) == tables and read_output("out") == finished


def test_a_failing_store_is_not_taken_for_damage(job, finished, monkeypatch):
    def fail(*_, **__):
        raise storage.StorageError("away")

    next(Path("out").glob("*.parquet")).unlink()
    monkeypatch.setattr(pq.ParquetFile, "read_row_groups", fail)
    with pytest.raises(storage.StorageError):
        pipeline.run(job)
    assert not Path("out/_state/damaged").exists()


def test_stored_answers_follow_output_state(job, finished):
    for number, state in enumerate(["shared", "other", None], 8):
        shutil.rmtree("out/_state/answers" if state == "other" else "none", ignore_errors=True)
        write_shard(Path(f"in/{number}.parquet"), list(range(number + 1)))
        assert pipeline.plan(job, set={"output.state": state}).requests_to_generate == 1
        assert pipeline.run(job, set={"output.state": state}).requests_generated == 1
    assert json.loads(Path("shared/format.json").read_text()) == {"version": 1}


@pytest.mark.parametrize("lost", ["other", "other/_state/manifest.pq"])
def test_prune_keeps_everything_while_a_sharer_cannot_be_read(job, lost):
    job["output"]["state"] = "shared"
    write_shard(Path("in/a.parquet"), [1])
    write_shard(Path("second/a.parquet"), [2])
    pipeline.run(job)
    pipeline.run(job, input="second", output="other")
    answers = os.listdir("shared/answers")
    Path(lost).rename("unmounted")
    with pytest.raises(pipeline.ConfigError, match="other"):
        prune("out")
    assert os.listdir("shared/answers") == answers


def test_only_settings_that_change_answers_need_update(job, finished):
    with pytest.raises(pipeline.ConfigError, match=r"dedupe\.by was 'pixels' and is now 'bytes'"):
        pipeline.run(job, set={"dedupe.by": "bytes"})
    assert pipeline.run(job, set={"media.background": "#ffffff"}).seconds["index"] == 0


def test_a_picture_that_is_replaced_under_its_path_is_answered_again(job, oracle):
    job["input"]["uri"] = "in/rows.csv"
    Path("in/rows.csv").write_text("image\na.png\nlate.png\n")
    Path("in/a.png").write_bytes(picture(1))
    pipeline.run(job)
    Path("in/late.png").write_bytes(picture(2))
    assert pipeline.run(job).requests_generated == 1
    Path("in").rename("moved")
    job["input"]["uri"] = "moved/rows.csv"
    assert pipeline.run(job).seconds["index"] == 0

    for row, (name, number) in enumerate([("a.png", 3), ("late.png", 4)]):
        Path("moved", name).write_bytes(picture(number))
        assert pipeline.run(job, set={"run.watch_media": False}).seconds["index"] == 0
        assert pipeline.plan(job).requests_to_generate == pipeline.run(job).requests_generated == 1
        assert oracle.matches(read_output("out")[row]["caption"], number)

    before = read_output("out")
    Path("moved/a.png").touch()
    assert pipeline.run(job).requests_generated == 0
    Path("moved/a.png").unlink()
    assert pipeline.run(job).seconds["index"] == 0 and read_output("out") == before


def test_a_rerun_says_that_it_cannot_watch_the_web(job, capsys):
    Path("1.png").write_bytes(picture(1))
    job["input"]["allow_hosts"] = ["127.0.0.1"]
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        Path("in/a.csv").write_text(f"image\nhttp://127.0.0.1:{server.server_port}/1.png\n")
        assert pipeline.run(job).requests_generated == 1
        server.shutdown()
    assert "from the web" not in capsys.readouterr().err
    assert pipeline.run(job).failure is None and "1 file(s) came from the web" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("task", "columns", "lacks"),
    [
        ({"prompt": "Describe it."}, {"title": ["x"]}, "media column"),
        ({}, {"prompt": ["Hello?"]}, "media column"),
        ({}, {"image": [picture(2)]}, "prompt column"),
        ({"prompt": "Is it {{ title }}?"}, {"image": [picture(2)]}, "column 'title'"),
        ({"prompt": "Is it {{ row['title'] }}?"}, {"image": [picture(2)]}, "column 'title'"),
        ({"prompt": "Is it {{ title | default('nice') }}?"}, {"image": [picture(2)]}, None),
        ({"prompt": "Look.{% if title %} {{ title }}{% endif %}"}, {"image": [picture(2)]}, None),
        ({}, {"prompt": ["Hello?"], "image": pa.nulls(1, pa.binary())}, None),
        ({}, {"messages": [[{"role": "user", "content": "Hello?"}]]}, None),
    ],
)
def test_a_shard_that_lacks_what_the_others_have_fails_by_name(job, task, columns, lacks):
    job["tasks"] = {"reply": task}
    write_shard(Path("in/a.parquet"), [1], title=["one"], prompt=["What is it?"])
    pq.write_table(pa.table(columns), "in/b.parquet")
    for _ in range(2):
        summary = pipeline.run(job)
        assert list(summary.shards_failed) == ["b.parquet"] * bool(lacks)
        assert not lacks or (f"no {lacks}" in summary.failure and "a.parquet has" in summary.failure)
        assert len(read_output("out")) == read_status("out", 0).rows_answered == (1 if lacks else 2)
    assert bool(pipeline.run(job, set={"input.media_optional": True}).failure) == (lacks not in (None, "media column"))


def test_a_job_of_text_alone_says_so_once(job, capsys):
    job["tasks"] = {"reply": {"prompt": "Answer {prompt}"}}
    for name in "abc":
        write_lines(f"in/{name}.jsonl", 1)
    assert pipeline.run(job, set={"run.wave_shards": 1}).failure is None
    said = capsys.readouterr().err
    assert said.count("No row holds media") == said.count("use double braces") == 1
