"""Conditions, chained tasks, retries, a task's own model, a cascade, confidence and boxes, through each way in."""

import json
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

import pipeline
from pipeline.config.jobfile import load_job
from pipeline.report import write_report
from pipeline.report.training import export_jsonl
from tests.support import by_rule
from tests.support.jobs import picture, stand_in_job, write_shard
from tests.support.local import LocalRunner, run_locally
from tests.tasks import scripted
from tests.tasks.test_coordinates import BOX, marked

NUMBERS = list(range(24))
KINDS = ["Letter" if number % 4 == 0 else "Receipt" for number in NUMBERS]
COLUMNS = {"truth": KINDS, "hint": ["pick Letter, hard" if kind == "Letter" else "pick Receipt" for kind in KINDS]}
TABLE = pa.table({"number": NUMBERS, "image": list(map(picture, NUMBERS)), **COLUMNS})
TO_LOCATE = pa.table({"image": [marked(6), picture(1)]})


@pytest.fixture
def job(tmp_path, cheap_model):
    small = shutil.copytree(cheap_model, tmp_path / "small")
    (small / "config.json").write_text(json.dumps(json.loads((small / "config.json").read_text()) | {"small": True}))
    cascade = {"model": {"name": str(small)}, "agreement": 0.7, "confidence": 0.9, "sample": 12}
    tasks = {
        "kind": {"prompt": "{{ hint }}", "choices": ["Receipt", "Letter"], "cascade": cascade},
        "body": {"prompt": "need 20", "max_tokens": 8, "retry": [{"max_tokens": 32}], "when": "tasks.kind == 'Letter'"},
        "echo": {"prompt": "Say {{ tasks.body }} {{ number }}.", "model": {"name": str(small)}},
    }
    engine = {"backend": by_rule.BACKEND, "args": {"log": str(tmp_path / "seen")}}
    return stand_in_job(tmp_path, cheap_model, engine=engine, tasks=tasks)


def assert_answered(rows):
    rows = sorted(rows, key=lambda row: row["number"])
    assert [(row["kind"], row["error"]) for row in rows] == [(kind, None) for kind in KINDS]
    assert [row["echo"] for row in rows] == [None if number % 4 else f"whole {number}" for number in NUMBERS]
    assert [row["body_info"]["attempts"] for row in rows] == [2, 0, 0, 0] * 6
    assert 12 <= sum(row["kind_info"]["escalated"] for row in rows) <= 18


@pytest.mark.slow
def test_skipped_rows_are_no_errors_and_are_counted_apart(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", NUMBERS, **COLUMNS)
    summary, rows = run_locally(job)
    assert_answered(rows)
    scores = pipeline.Result.read(summary.output).evaluate("truth", "echo").as_dict()
    assert (scores["rows"], scores["rows_skipped"], scores["rows_failed"]) == (6, 18, 0)
    for where in ("tasks.body != 'cut'", "tasks.body | length > 3", "tasks.body_info.attempts == 2", "echo"):
        counts = export_jsonl(summary.output, str(tmp_path / "rows.jsonl"), where)
        assert [counts[name] for name in ("answered", "left_out", "undecided", "failed")] == [6, 18, 0, 0]
    write_report(summary.output)
    page = (tmp_path / "out/_report.html").read_text()
    assert "6 answered, 0 failed, 18 skipped, 6 tried again" in page
    assert f"24 answered, 0 failed, {summary.tasks['kind']['escalated']} by the large model" in page


@pytest.mark.slow
def test_a_result_that_a_cap_stopped_shows_each_answer_beside_its_own_picture(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", [1, 2, 3])
    job["tasks"] = {"echo": {"prompt": "Say {{ number }}.", "when": "number < 3"}}
    summary, _ = run_locally(job, {"run.max_requests": 1})
    stopped = pipeline.Result(summary, summary.output, stays=False)
    whole = pipeline.Result(run_locally(job)[0], summary.output, stays=False)
    shown, all_rows = (set(re.findall("<tr>.*?</tr>", each._repr_html_())) for each in (stopped, whole))
    assert shown < all_rows and len(stopped) == len(shown) - 1 > 0 and "max_requests" in stopped._repr_html_()


@pytest.mark.slow
def test_attempts_that_a_retry_mends_are_neither_errors_nor_savings(job, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.driver.tally.ERROR_SAMPLE", 2)
    write_shard(tmp_path / "in/a.parquet", [1, 2, 3])
    schema = {"properties": {"a": {"type": "integer"}}}
    job["tasks"] = {"fields": {"prompt": "mend", "schema": schema, "retry": [{"temperature": 1}]}}
    summary, rows = run_locally(job, {"run.max_error_rate": 0.1})
    assert [row["fields"] for row in rows] == [{"a": 1}] * 3
    assert "6 in all, 6 distinct, 3 generated\n" in str(summary)


@pytest.fixture
def locating(job):
    task = {"prompt": "Where?", "schema": {"properties": {"box": BOX}}, "when": "media_info[0].width > 32"}
    task |= {"confidence": True, "coordinates": {"boxes": ["box"], "units": "0-100"}}
    engine = {"backend": scripted.BACKEND, "args": {"script": '{"box": [10, 25, 50, 75]}'}}
    return job | {"tasks": {"found": task}, "media": {"measure": True}, "engine": engine}


def assert_located(rows):
    small, large = sorted(rows, key=lambda row: row["media_info"][0]["width"])
    assert (small["found"], small["found_info"]["finish_reason"], small["error"]) == (None, "skipped", None)
    assert (large["found"], large["found_info"]["confidence"]) == ({"box": [20, 20, 100, 60]}, {"box": [1] * 4})


@pytest.fixture
def local_session(monkeypatch):
    monkeypatch.setattr("pipeline.notebook.session.SessionRunner", LocalRunner)
    monkeypatch.setattr(LocalRunner, "close", LocalRunner.unload, raising=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "runs_on", ["local_session", pytest.param("local_ray", marks=[pytest.mark.ray, pytest.mark.long])]
)
def test_a_session(job, tmp_path, runs_on, request):
    request.getfixturevalue(runs_on)
    with pipeline.Session(job) as session:
        assert_answered(session.ask(TABLE).to_arrow().to_pylist())
        changed = job["tasks"] | {"echo": job["tasks"]["echo"] | {"prompt": "Say {{ tasks.body }} again."}}
        assert session.ask(TABLE, tasks=changed).summary.requests_generated == 6
        session.save(tmp_path / "job.yaml")
    assert load_job(tmp_path / "job.yaml").tasks == load_job(job | {"tasks": changed}).tasks


@pytest.mark.slow
def test_measures_confidence_and_boxes(locating, local_session):
    with pipeline.Session(locating) as session:
        assert_located(session.ask(TO_LOCATE).to_arrow().to_pylist())


@pytest.mark.ray
def test_apply(job, tmp_path, locating, local_ray, without_actors):
    dataset = ray.data.from_arrow([TABLE[:12], TABLE[12:]])
    with pytest.raises(pipeline.MmpipeError, match=r"no answer yet.*max_requests"):
        pipeline.apply(dataset, job, set={"run.max_requests": 5})
    pipeline.apply(dataset, job).map(lambda row: row | {"mine": 1}).write_parquet(str(tmp_path / "written"))
    rows = pq.read_table(tmp_path / "written").to_pylist()
    assert_answered(rows)
    assert all(dict(row["kind_info"]["probabilities"])[row["kind"]] > 0.9 for row in rows)
    assert_located(pipeline.apply(ray.data.from_arrow(TO_LOCATE), locating, output=tmp_path / "boxes").take_all())
