"""Running again: increments, changed settings, retries and shared state."""

import json
import os
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline.driver import flow
from pipeline.driver.prune import prune
from pipeline.report.status import read_status
from pipeline.runners import dataflow
from tests.support.jobs import picture, read_output, write_shard
from tests.support.local import LocalRunner
from tests.support.stand_in import requests_seen

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("local_ray")]


@pytest.fixture(autouse=True, params=["in process", pytest.param("on Ray Data", marks=pytest.mark.long)])
def host(request, monkeypatch):
    if request.param == "on Ray Data":
        yield
        return
    monkeypatch.setattr(flow, "Runner", LocalRunner)
    with dataflow.in_process():
        yield


def stamps(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("*.parquet")}


def spoil_unnoticed(path):
    """Make a file unreadable while its size and time stay the same."""
    before = path.stat()
    path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_nights_of_a_growing_input(tmp_path, job, oracle, monkeypatch):
    out = tmp_path / "out"
    write_shard(tmp_path / "in/a.parquet", [1, 2])
    write_shard(tmp_path / "in/b.parquet", [2, 3])
    assert pipeline.run(job).requests_generated == 3
    first = stamps(out)
    spoil_unnoticed(tmp_path / "in/a.parquet")

    with monkeypatch.context() as patch:
        patch.setattr(flow.Runner, "join", None)  # a run with nothing to do never joins Ray
        idle = pipeline.run(job)
    assert (idle.rows, idle.media_unique, idle.requests_generated, idle.engine) == (4, 3, 0, None)

    write_shard(tmp_path / "in/c.parquet", [1, 3])
    repeats = pipeline.run(job)
    assert (repeats.rows, repeats.requests_generated, repeats.media_encoded) == (6, 0, 0)
    assert first.items() < stamps(out).items()

    write_shard(tmp_path / "in/b.parquet", [3, 4, 2])
    (tmp_path / "in/c.parquet").unlink()
    changed = pipeline.run(job)
    assert (changed.rows, changed.media_unique, changed.requests_generated) == (5, 4, 1)
    assert len(first.items() & stamps(out).items()) == 1

    write_shard(tmp_path / "in/d.parquet", [1], note=["a new column"])
    next(out.glob("part-b*")).unlink()
    assert pipeline.run(job).requests_generated == 0
    rows = read_output(out)
    assert [(row["number"], row["note"]) for row in rows] == [
        *((number, None) for number in (1, 2, 3, 4, 2)),
        (1, "a new column"),
    ]
    assert len({pq.read_schema(file) for file in out.glob("*.parquet")}) == 1
    assert all(oracle.matches(row["caption"], row["number"]) for row in rows)
    assert len(list((tmp_path / "seen").iterdir())) == 2  # engines started


def test_settings_never_mix(tmp_path, job):
    write_shard(tmp_path / "in/a.parquet", [1, 2])
    write_shard(tmp_path / "in/b.parquet", [3, 4, 5])
    assert pipeline.run(job, limit=3).rows == 3
    assert pipeline.run(job).requests_generated == 2

    job["tasks"]["extra"] = {"prompt": "What else?"}
    assert pipeline.run(job).requests_generated == 5

    before = read_output(tmp_path / "out")
    write_shard(tmp_path / "other/z.parquet", [9])
    for change, words in [
        ({"tasks.caption.prompt": "Other."}, "tasks.caption.prompt was 'Describe it.' and is now 'Other.'"),
        ({"tasks": {"extra": job["tasks"]["extra"]}}, "tasks.caption is gone"),
        ({"model.dtype": "bfloat16"}, "model.dtype"),
        ({"media.background": "black"}, "media.background"),
        ({"input.limit": 2}, "input.limit"),
        ({"input.uri": str(tmp_path / "other")}, "none of the earlier shards"),
    ]:
        with pytest.raises(pipeline.ConfigError, match=words):
            pipeline.run(job, set=change)
    assert read_output(tmp_path / "out") == before

    updated = pipeline.run(job, set={"tasks.caption.prompt": "Other.", "run.update": True})
    assert updated.requests_generated == 5
    assert all("Other." in row["caption"] for row in read_output(tmp_path / "out"))
    assert prune(str(tmp_path / "out"))["answers_removed"] == 5

    (tmp_path / "in").rename(tmp_path / "moved")
    moved = pipeline.run(job, input=tmp_path / "moved", set={"tasks.caption.prompt": "Other.", "engine.replicas": 2})
    assert moved.requests_generated == 0
    assert [row["row_id"] for row in read_output(tmp_path / "out")] == [row["row_id"] for row in before]


def test_a_wave_that_is_answered_is_published_before_the_next_is_read(tmp_path, job, monkeypatch):
    monkeypatch.setattr(flow, "Runner", LocalRunner)  # which answers at once
    for shard in range(3):
        write_shard(tmp_path / f"in/{shard}.parquet", [shard // 2, 7])
    seen = []
    index = flow.Planner._index

    def watch(planner, entries, stage):
        seen.append((len(entries), len(stamps(tmp_path / "out")), (tmp_path / "out/_SUCCESS").exists()))
        index(planner, entries, stage)

    monkeypatch.setattr(flow.Planner, "_index", watch)
    summary = pipeline.run(job, set={"run.wave_shards": 1})
    assert seen == [(1, 0, False), (2, 1, False)]
    assert summary.requests_generated == summary.requests_unique == summary.media_encoded == 3


def test_passing_failures_are_retried_and_a_flag_retries_the_rest(tmp_path, job):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/here.png").write_bytes(picture(1))
    rows = [{"image": "here.png", "text": text} for text in ("fine", "slow", "odd")]
    rows.append({"image": "late.png", "text": "fine"})
    (tmp_path / "in/rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job["input"]["uri"] = str(tmp_path / "in/rows.jsonl")
    job["tasks"] = {"caption": {"prompt": "{{ text }}"}}
    faults = {"engine.args.hang_on": "slow", "engine.args.refuse_on": "odd", "engine.request_timeout": 1}
    assert pipeline.run(job, set=faults).rows_failed == 3
    status = read_status(str(tmp_path / "out"), 2)
    assert (status.state, status.rows_answered, status.rows_failed) == ("finished", 1, 3)
    assert [row["error"]["code"] for row in status.failed_rows] == ["timeout", "refused"]

    again = pipeline.run(job)
    assert (again.requests_generated, again.rows_failed) == (1, 2)

    (tmp_path / "in/late.png").write_bytes(picture(2))
    last = pipeline.run(job, set={"run.retry_failed": True})
    assert (last.requests_generated, last.rows_failed) == (2, 0)


def test_a_shard_that_changes_after_indexing_yields_to_another_copy(tmp_path, job, oracle):
    (tmp_path / "in").mkdir()
    for name in "ab":
        (tmp_path / f"in/{name}.png").write_bytes(picture(1))
        pq.write_table(pa.table({"image": [f"{name}.png"]}), tmp_path / f"in/{name}.parquet")
    job["input"]["uri"] = str(tmp_path / "in/*.parquet")
    pipeline.plan(job)
    (tmp_path / "in/a.png").write_bytes(picture(2))

    summary = pipeline.run(job)
    assert list(summary.shards_failed) == ["a.parquet"] and not (tmp_path / "out/_SUCCESS").exists()
    [row] = read_output(tmp_path / "out")
    assert row["source"] == "b.parquet" and oracle.matches(row["caption"], 1)

    assert pipeline.run(job).failure is None
    assert oracle.matches(read_output(tmp_path / "out")[0]["caption"], 2)


def test_an_unreadable_shard_fails_the_run_and_is_read_next_time(tmp_path, job):
    write_shard(tmp_path / "in/a.parquet", [1])
    write_shard(tmp_path / "in/b.parquet", [1])
    whole = (tmp_path / "in/b.parquet").read_bytes()
    (tmp_path / "in/b.parquet").write_bytes(whole[:100])
    summary = pipeline.run(job)
    assert "b.parquet" in summary.failure and len(read_output(tmp_path / "out")) == 1
    assert not (tmp_path / "out/_SUCCESS").exists()

    (tmp_path / "in/b.parquet").write_bytes(whole)
    assert pipeline.run(job).failure is None and len(read_output(tmp_path / "out")) == 2


@pytest.mark.parametrize("folder", ["answers", "index"])
def test_damage_that_a_task_meets_is_mended(tmp_path, job, oracle, folder):
    write_shard(tmp_path / "in/a.parquet", [1, 2])
    pipeline.run(job)
    for path in [*(tmp_path / "out/_state" / folder).iterdir(), *(tmp_path / "out").glob("*.parquet")]:
        path.write_bytes(path.read_bytes()[:100])
    assert pipeline.run(job, set={"run.partition_rows": 1}).requests_generated == 2 * (folder == "answers")
    assert [oracle.matches(row["caption"], row["number"]) for row in read_output(tmp_path / "out")] == [True] * 2


def test_jobs_that_share_state_share_answers_and_pruning_keeps_both_sets(tmp_path, job):
    write_shard(tmp_path / "in/a.parquet", [1, 2])
    write_shard(tmp_path / "second/b.parquet", [2, 1])
    job["output"]["state"] = str(tmp_path / "shared")
    pipeline.run(job)
    other = {"input": tmp_path / "second", "output": tmp_path / "out2"}
    assert pipeline.run(job, **other).requests_generated == 0

    write_shard(tmp_path / "in/a.parquet", [1])
    pipeline.run(job)
    assert prune(str(tmp_path / "out")) == {"answers_kept": 2, "answers_removed": 0, "tables_removed": 2}
    shutil.rmtree(tmp_path / "out2")
    with pytest.raises(pipeline.ConfigError, match="out2 shares these answers") as refusal:
        prune(str(tmp_path / "out"))
    os.remove(re.search(r"delete (\S+)", str(refusal.value))[1])
    assert prune(str(tmp_path / "out"))["answers_removed"] == 1
    assert len(requests_seen(tmp_path / "seen")) == 2
