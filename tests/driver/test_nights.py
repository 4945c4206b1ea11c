"""What someone on call sees of a nightly job: its history, its alarms, its log and its cost."""

import json
import re
from pathlib import Path

import pytest

import pipeline
from pipeline.cli import main
from pipeline.io import storage
from pipeline.report import write_report
from pipeline.report.status import read_status
from pipeline.runners import logs
from pipeline.state.folder import StateFolder
from pipeline.state.runs import read_runs
from tests.support.jobs import picture, read_output, save_job, wait_for
from tests.support.local import LocalRunner

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("here")]


def add_photos(good=(), broken=()):
    for number in good:
        Path(f"in/{number:03}.png").write_bytes(picture(number))
    for number in broken:
        Path(f"in/{number:03}.png").write_bytes(b"not a picture")


def write_prompts(name, prompts):
    Path(f"in/{name}.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def history():
    return [(run.outcome, run.rows_new, run.rows_new_failed, run.rows_removed) for run in read_status("out", 0).runs]


def test_status_tells_the_nights_apart(tmp_path, job, capsys):
    job["run"] = {"max_error_rate": 0.1}
    add_photos(good=range(1, 70), broken=[0])
    first = pipeline.run(job)
    add_photos(good=[70, 71], broken=range(72, 78))
    assert main(["run", str(save_job(tmp_path, job))]) == 1 and "6 of 8 new rows failed" in capsys.readouterr().err
    assert len(read_output("out")) == 78 and not Path("out/_SUCCESS").exists()
    status = read_status("out", 2)
    assert status.state == "failed" and [row["source"] for row in status.failed_rows] == ["072.png", "073.png"]
    assert read_status("out", 0).failed_rows[-1]["source"] == "000.png"
    log = Path("out/_run.log").read_text()
    assert re.search(r"^\d{4}-\S+Z mmpipe: Failed 077\.png row 0, undecodable", log, re.M) and "000.png" not in log

    Path("in/001.png").unlink()
    add_photos(good=[72])
    assert pipeline.run(job).failure is None
    assert status.runs[0].id in next(Path("out/_state/runs").glob("*.log")).read_text()
    with pytest.raises(pipeline.ConfigError):
        pipeline.run(job, prompt="Another.")
    assert history() == [("refused", 0, 0, 0), ("finished", 1, 0, 1), ("failed", 8, 6, 0), ("finished", 70, 1, 0)]
    assert main(["status", "out", "--all-runs"]) == 0
    shown = capsys.readouterr().out
    assert "finished (but the last run was refused)" in shown and "6 of 8 new rows failed" in shown
    assert first.run_id[:8] in shown and job["model"]["name"] in shown


def test_bad_files_stop_one_night_and_not_every_later_one(job):
    job["run"] = {"max_error_rate": 0.1}
    add_photos(good=[0, 1], broken=range(2, 122))
    with pytest.raises(pipeline.MmpipeError, match=r"120 of 122 new rows.*raise that limit.*the next run goes on"):
        pipeline.run(job)
    assert not Path("seen").exists() and "Failed 121.png" in Path("out/_run.log").read_text()
    for number, retry in ((200, False), (201, True)):
        add_photos(good=[number])
        assert pipeline.run(job, set={"run.retry_failed": retry}).failure is None
    assert history() == [("finished", 1, 0, 0), ("finished", 3, 0, 0), ("failed", 120, 120, 0)]


def test_requests_that_fail_again_raise_no_alarm(job):
    job["tasks"], job["engine"]["args"]["refuse_on"] = {"reply": {}}, "bad"
    write_prompts("a", [f"bad {row}" for row in range(120)] + ["good"])
    pipeline.run(job)
    summary = pipeline.run(job, set={"run.max_error_rate": 0.1, "run.retry_failed": True})
    assert (summary.failure, summary.rows_failed, summary.rows_new) == (None, 120, 0)


def test_a_file_that_grows_or_is_replaced_is_new_only_where_it_differs(job):
    job["tasks"] = {"reply": {}}
    for prompts, new in (("abc", 3), ("abcd", 1), ("wxcz", 3)):
        write_prompts("today", prompts)
        assert pipeline.run(job).rows_new == new
    job["tasks"]["more"] = {"prompt": "Is {{ prompt }} a vowel?", "choices": ["yes", "no"]}
    assert pipeline.run(job).rows_new == 4


def test_an_interrupted_run_and_a_killed_one_say_so(job, monkeypatch):
    def interrupt(*_):
        assert (read_status("out", 0).state, history()) == ("running", [("running", 0, 0, 0)])
        raise KeyboardInterrupt

    add_photos(good=[0])
    monkeypatch.setattr(LocalRunner, "submit", interrupt)
    with pytest.raises(KeyboardInterrupt):
        pipeline.run(job)
    assert history() == [("interrupted", 0, 0, 0)] and "SIGTERM" in Path("out/_run.log").read_text()
    [record] = read_runs(state := StateFolder("out"), 1)
    record.outcome = "running"
    record.save(state)
    assert (read_status("out", 0).state, history()) == ("unfinished", [("killed", 0, 0, 0)])


def test_a_log_reaches_its_bucket_while_the_run_lasts(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "UPLOAD_SECONDS", 0.01)
    folder = f"memory://{tmp_path.name}"
    with logs.logs_to(f"{folder}/log") as write:
        write("first\n")
        wait_for(lambda: storage.list_names(folder), 30)
        print("second")
        wait_for(lambda: storage.read_bytes(f"{folder}/log") == b"first\nsecond\n", 30)
        write("last\n")
    assert storage.read_bytes(f"{folder}/log").endswith(b"last\n")


def test_a_cap_stops_a_run_that_the_next_one_finishes(tmp_path, job, capsys):
    job["tasks"], job["run"] = {"reply": {}}, {"max_requests": 4, "wave_shards": 1}
    for name in "abc":
        write_prompts(name, [f"{name} {row}" for row in range(4)])
    assert main(["run", str(save_job(tmp_path, job))]) == 0 and "run.max_requests (4)" in capsys.readouterr().out
    assert len(read_output("out")) == 4 and not Path("out/_SUCCESS").exists()
    assert read_status("out", 0).state == "stopped"
    second, third = pipeline.run(job), pipeline.run(job)
    assert second.stopped and not third.stopped and second.requests_generated == third.requests_generated == 4
    assert len(read_output("out")) == 12 and Path("out/_SUCCESS").exists()
    assert history() == [("finished", 4, 0, 0), ("stopped", 4, 0, 0), ("stopped", 4, 0, 0)]


def test_a_cap_counts_the_answers_that_were_stored_but_not_yet_reported(job, monkeypatch):
    def submit(runner, resolved, state, run, placement, work, report, more):
        parcels = []
        answer(runner, resolved, state, run, placement, work, parcels.append, more)
        assert parcels[0].counts["requests_generated"] < 40
        report(parcels[0])

    job["tasks"], job["engine"]["args"] = {"reply": {}}, {"capacity": 1, "refuse_on": "bad"}
    write_prompts("a", ["an earlier night"])
    pipeline.run(job)
    answer = LocalRunner.submit
    monkeypatch.setattr(LocalRunner, "submit", submit)
    write_prompts("b", [*map(str, range(40)), "bad"])
    summary = pipeline.run(job, set={"run.max_requests": 1})
    assert (summary.requests_generated, summary.requests_failed) == (40, 1)


def test_gpu_hours_are_priced_and_capped(job, monkeypatch):
    def submit(runner, resolved, state, run, placement, work, report, more):
        runner._gpu_seconds += 1800
        return answer(runner, resolved, state, run, placement, work, report, more)

    answer = LocalRunner.submit
    monkeypatch.setattr(LocalRunner, "submit", submit)
    job["tasks"], job["run"] = {"reply": {}}, {"gpu_hour_price": 3, "max_gpu_hours": 1, "wave_shards": 1}
    write_prompts("a", "aaaaaabb")
    first = pipeline.run(job)
    assert (first.gpu_hours, first.cost, first.gpu_hours_per_million_rows) == (0.5, 1.5, 62_500)
    assert (first.requests_reused, first.gpu_hours_saved, first.cost_saved) == (6, 1.5, 4.5)
    assert "0.500 hours (cost 1.50), 62,500.00 for a million new rows; reuse saved about 1.500" in str(first)
    page = " ".join(Path(write_report("out")).read_text().split())
    assert "0.50 GPU-hours at a cost of 1.50, which is 62,500.00" in page and "1.50 GPU-hours, worth 4.50." in page
    for name in "bcde":
        write_prompts(name, ["a", name * 2])
    second = pipeline.run(job)
    assert "run.max_gpu_hours (1)" in second.stopped and read_status("out", 0).runs[0].cost == 3
    assert not pipeline.run(job, set={"run.max_gpu_hours": 2}).stopped and len(read_output("out")) == 16


def test_a_night_reads_and_writes_nothing_of_the_shards_at_rest(job):
    job["tasks"] = {"reply": {}}
    for name in "abcdef":
        write_prompts(name, [name, "the same"])
    pipeline.run(job)
    for path in Path("out/_state/index").iterdir():
        path.write_bytes(b"")
    files = {
        path: path.stat().st_mtime_ns for path in [*Path("out").glob("part-[c-f]*"), Path("out/_state/manifest.pq")]
    }
    Path("in/a.jsonl").unlink()
    write_prompts("b", ["changed", "the same"])
    write_prompts("g", ["g", "c"])
    summary = pipeline.run(job)
    assert (summary.rows, summary.rows_removed, summary.requests_unique, summary.requests_generated) == (12, 2, 7, 2)
    assert files == {path: path.stat().st_mtime_ns for path in files} and not Path("out/_state/damaged").exists()
