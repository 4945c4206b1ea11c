import base64
import io
import shutil
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from pipeline.errors import ConfigError
from pipeline.report import sample, status, thumbnails, write_report
from pipeline.report.distributions import TaskFigures
from pipeline.report.duplicates import KeyCounter
from pipeline.report.figures import gather_figures
from pipeline.report.status import Snapshot, read_status
from pipeline.stages import output
from pipeline.state.lease import Lease
from tests.report.cases import TASKS, reply, write_input
from tests.support.jobs import pixels, write_shard


@pytest.fixture
def job(tmp_path, begin):
    write_input(tmp_path)
    return begin(tasks=TASKS)


def figures_of(job):
    return gather_figures(Snapshot(job.uri))


def pairs(bars):
    return [(bar.label, bar.value) for bar in bars]


def counts(status):
    return status.rows, status.rows_answered, status.rows_failed, status.rows_waiting


@pytest.mark.parametrize(("published", "look_up_keys"), [(True, 1000), (False, 1000), (False, 9)])
def test_the_figures_are_the_same_before_and_after_publishing(job, monkeypatch, published, look_up_keys):
    monkeypatch.setattr(status, "_LOOK_UP_KEYS", look_up_keys)
    job.index().answer(reply)
    figures = figures_of(job.finish() if published else job)
    assert figures.status.state == ("finished" if published else "unfinished")
    assert counts(figures.status) == counts(read_status(job.uri, 1)) == (11, 9, 2, 0)
    assert figures.status.errors == {"refused": 1, "undecodable": 1}
    assert [row["row_id"] for row in figures.error_examples["undecodable"]] == ["c.parquet#1"]

    caption, kind = figures.tasks
    assert (caption.answered, caption.failed, caption.cut_short, caption.labels) == (9, 2, 1, [])
    assert pairs(caption.lengths) == [("1", 4), ("2", 2), ("3", 0), ("4", 1), ("5", 1), ("6", 1)]
    assert (caption.length_at(0.5), caption.length_at(1)) == (2, 6)
    assert pairs(kind.labels) == [("odd", 6), ("even", 4), ("none", 0)]

    found = figures.duplicates
    assert (found.media, found.media_unique, found.requests, found.requests_unique) == (10, 6, 20, 12)
    assert [(cluster.copies, cluster.row_ids) for cluster in found.clusters] == [
        (4, ["a.parquet#0", "a.parquet#2", "b.parquet#1", "c.parquet#2"]),
        (2, ["a.parquet#1", "b.parquet#3"]),
    ]


def test_a_running_job_shows_each_picture_beside_its_own_answer(job):
    job.index(2).answer(lambda task, row: row["input.number"] != 4 and reply(task, row)).publish()
    with Lease(job.state, 60, lambda: "infer: 8/10 requests"):
        figures = figures_of(job)
    assert (figures.status.state, figures.status.shards_published, figures.stages) == ("running", 1, [])
    assert counts(figures.status) == (8, 6, 1, 1)
    assert len(figures.sample) == 7
    for row in figures.sample:
        number = int(row.inputs["number"])
        assert row.answers[0].text == (None if number == 3 else f"Picture number{number}")
        assert row.answers[1].probability == (0.75 if number % 2 else 0.9)
        url = figures.thumbnails.pictures[row.media.infos[0].key]
        shown = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("L")
        expected = Image.fromarray(pixels(number)).convert("L")
        assert np.abs(np.array(shown, float) - np.array(expected, float)).mean() < 10


def test_a_report_changes_nothing_but_its_page_and_needs_no_ray_or_torch(job):
    job.index().answer(reply)
    before = {path: path.stat().st_mtime_ns for path in job.folder.rglob("*") if path.is_file()}
    code = "import sys, pipeline.report as r; r.write_report(sys.argv[1]); print({'ray', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code, job.uri], text=True) == "set()\n"
    after = {path: path.stat().st_mtime_ns for path in job.folder.rglob("*") if path.is_file()}
    assert after.pop(job.folder / "_report.html") and after == before


def test_stages_add_up_to_the_run(job):
    assert pairs(figures_of(job.index().answer(reply).finish()).stages) == [("index", 2), ("infer", 150), ("other", 8)]


@pytest.mark.parametrize(("fault", "reason"), [("gone", "does not exist"), ("changed", "changed"), ("slow", "took")])
def test_an_unreadable_input_costs_only_the_pictures(job, tmp_path, monkeypatch, fault, reason):
    job.index().answer(reply).finish()
    released = threading.Event()
    if fault == "gone":
        shutil.rmtree(tmp_path / "in")
    elif fault == "changed":
        for path in (tmp_path / "in").iterdir():
            write_shard(path, [7, 8, 9, 10])
    else:
        monkeypatch.setattr(thumbnails, "SECONDS", 0.05)
        monkeypatch.setattr(thumbnails, "fetch_pixels", lambda *_: released.wait() and ())
    try:
        figures = figures_of(job)
    finally:
        released.set()
    assert figures.thumbnails.problem.startswith("6 of 6 pictures") and reason in figures.thumbnails.problem
    assert counts(figures.status) == (11, 9, 2, 0) and len(figures.sample) == 10


def test_a_deleted_output_file_is_read_from_the_stored_answers(job):
    job.index().answer(reply).finish()
    (job.folder / output.part_name("b.parquet")).unlink()
    for found in (figures_of(job).status, read_status(job.uri, 1)):
        assert (found.state, found.shards_published, counts(found)) == ("unfinished", 2, (11, 9, 2, 0))


def test_a_shard_that_a_live_run_has_dropped_counts_as_waiting(job):
    job.index().answer(reply)
    (job.folder / job.state.index_file(job.indexed[1].indexed.scan_id)).unlink()
    assert counts(figures_of(job).status) == (11, 5, 2, 4)


def test_a_job_that_has_only_begun_has_a_page(job):
    (job.folder / "_state/manifest.pq").unlink()
    write_report(job.uri)
    assert "No row has an answer yet" in (job.folder / "_report.html").read_text()
    write_report(job.index().uri)
    assert counts(figures_of(job).status) == (11, 0, 1, 10)


def test_shards_with_no_rows_or_no_media_have_a_page(tmp_path, begin):
    write_shard(tmp_path / "in/a.parquet", [])
    pq.write_table(pa.table({"prompt": ["Why?", "Why?"]}), tmp_path / "in/b.parquet")
    job = begin(tasks={"reply": {}}).index().answer(lambda *_: {"text": "Because."})
    for figures in (figures_of(job), figures_of(job.finish())):
        assert [row.inputs for row in figures.sample] == [{"prompt": "Why?"}] * 2
        assert (figures.duplicates.requests_unique, figures.thumbnails.problem) == (1, None)
    assert write_report(job.uri) == str(job.folder / "_report.html")


def test_a_folder_that_is_no_output_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="not an mmpipe output"):
        write_report(str(tmp_path))


def test_the_sample_is_repeatable_and_opens_few_shards(tmp_path, begin, monkeypatch):
    monkeypatch.setattr(sample, "ROWS", 12)
    monkeypatch.setattr(sample, "SHARDS", 3)
    for shard in range(6):
        write_shard(tmp_path / f"in/{shard}.parquet", [1] * 40)
    job = begin().index().answer(reply)
    drawn = [row.row_id for row in figures_of(job).sample]
    assert drawn == [row.row_id for row in figures_of(job.finish()).sample]
    shards, rows = zip(*(row_id.split("#") for row_id in drawn), strict=True)
    assert len(set(drawn)) == 12 and len(set(shards)) == 3 and max(map(int, rows)) >= 12


def test_the_page_stays_under_5_mb_whatever_the_answers(tmp_path, begin):
    write_shard(tmp_path / "in/a.parquet", [1] * 300)
    job = begin(tasks={name: {"prompt": name} for name in "abc"}).index().answer(lambda *_: {"text": "&" * 9000})
    write_report(job.uri)
    assert 4_000_000 < (job.folder / "_report.html").stat().st_size < 5_000_000


def test_keys_beyond_the_memory_bound_still_give_the_largest_clusters():
    rng = np.random.default_rng(0)
    keys = rng.integers(0, 1 << 60, 50_000)
    stream = rng.permutation(np.concatenate([keys, np.repeat(keys[:3], [900, 600, 300])]))
    small, large = KeyCounter(1000), KeyCounter(100_000)
    for part in np.array_split(stream, 70):
        small.add(part)
        large.add(part)
    assert large.distinct() == 50_000 and small.distinct() == pytest.approx(50_000, rel=0.1)
    assert list(large.commonest(10)) == list(small.commonest(3)) == list(keys[:3])


def task_with(texts, lengths, choices=None):
    task = TaskFigures("t", {"prompt": "", "choices": choices})
    info = [{"completion_tokens": length, "finish_reason": "stop", "error": None} for length in lengths]
    task.add(pa.table({"t": texts, "t_info": info}))
    return task


def test_charts_stay_small_and_lose_no_row():
    names = [f"class {number}" for number in range(1000)]
    labels = task_with(names, [1] * 1000, choices=names).labels
    assert len(labels) == 21 and pairs(labels)[-1] == ("(980 more)", 980)
    free = task_with(names, range(1000))
    assert free.labels == [] and [bar.value for bar in free.lengths] == [50] * 20


def test_free_text_that_keeps_to_a_few_answers_is_charted_as_labels():
    assert pairs(task_with(["Yes."] * 3 + ["No."] * 9, [2] * 12).labels) == [("No.", 9), ("Yes.", 3)]
