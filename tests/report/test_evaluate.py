"""The expected figures are worked out by hand."""

import json
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.cli import main
from pipeline.errors import ConfigError
from pipeline.notebook.result import Result
from pipeline.report import write_report
from pipeline.report.evaluate import evaluate
from pipeline.report.figures import gather_figures
from pipeline.report.scores import matches, text_scores
from pipeline.report.status import Snapshot
from tests.support.jobs import write_shard

pytestmark = pytest.mark.slow

CHOICES = {"choices": ["Yes", "No"]}
TASKS = {"shy": {"prompt": "A cat?"} | CHOICES, "bold": {"prompt": "Is it a cat?"} | CHOICES}
# Pictures 0 to 4 are cats. Both prompts rank every cat above the rest, but few pass one half in the first.
YES = {"shy": [0.4, 0.35, 0.3, 0.3, 0.25, 0.15, 0.08, 0.02], "bold": [0.97, 0.92, 0.85, 0.75, 0.65, 0.55, 0.25, 0.15]}
REFUSED = {"error": {"code": "refused", "message": "No.", "transient": False}}
SKIPPED = {"finish_reason": "skipped", "prompt_tokens": None, "completion_tokens": None}


def reply(task, row):
    if (number := row["input.number"]) > 8:
        return {9: REFUSED, 10: SKIPPED}.get(number)
    share = YES[task][number % 8]
    return {"text": "Yes" if share > 0.5 else "No", "probabilities": [share, 1 - share]}


def figures(job, truth, *tasks):
    snapshot = Snapshot(job.uri)
    return evaluate(snapshot, snapshot.settled(snapshot.shards), truth, tasks).as_dict()


@pytest.fixture
def cats(tmp_path, begin):
    """Eight rows to score, and one each that has no truth, fails, is skipped and waits."""
    write_shard(tmp_path / "in/a.parquet", range(6), cat=["yes"] * 5 + ["no"])
    write_shard(tmp_path / "in/b.parquet", range(6, 12), cat=["NO", " no", "", "yes", "yes", "yes"])
    return begin(tasks=TASKS).index().answer(reply).finish(rows=12)


def test_two_prompts_of_different_accuracy_both_separate_the_classes(cats, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["evaluate", cats.uri, "--truth", "cat", "--task", "shy", "--task", "bold", "--json"]) == 0
    shy = json.loads(capsys.readouterr().out)
    bold = shy["second"]
    assert [shy[f"rows{end}"] for end in ("", "_without_truth", "_failed", "_skipped", "_waiting")] == [8, 1, 1, 1, 1]
    assert (shy["accuracy"], bold["accuracy"], shy["auc"], bold["auc"]) == (3 / 8, 7 / 8, 1, 1)
    assert bold["interval"] == pytest.approx([0.529, 0.978], abs=1e-3)
    assert bold["confusion"] == {"Yes": {"Yes": 5}, "No": {"Yes": 1, "No": 2}}
    assert shy["by_choice"]["Yes"] == {"auc": 1, "best_threshold": 0.2, "accuracy": 1}
    assert bold["by_choice"]["Yes"]["best_threshold"] == 0.6
    kept = {level["threshold"]: (level["coverage"], level["precision"]) for level in bold["by_threshold"]}
    assert (kept[0.5], kept[0.6], kept[0.9], kept[0.99]) == ((1, 7 / 8), (7 / 8, 1), (2 / 8, 1), (0, None))
    assert shy["paired"] == {
        "rows": 8,
        "only_first_right": 1,
        "only_second_right": 5,
        "p_value": pytest.approx(14 / 64),
    }
    assert shy["examples"][-1] == {"row_id": "a.parquet#5", "truth": "no", "answers": ["No", "Yes"]}

    assert main(["evaluate", cats.uri, "--truth", "cat", "--task", "bold"]) == 0
    assert re.search(
        r"Skipped, not scored +1\n.*Accuracy +87.5%\n.*a.parquet#5 +no +Yes", capsys.readouterr().out, re.S
    )


def test_the_report_shows_the_pictures_that_two_tasks_differ_on_and_counts_skipped_rows_apart(cats):
    write_report(cats.uri, "cat", ["shy", "bold"])
    page = (cats.folder / "_report.html").read_text()
    section = page.partition('id="evaluation"')[2].partition("</section>")[0]
    assert "37.5%" in section and len(set(re.findall(r'src="(data:[^"]+)', section))) == 6
    assert "9 answered, 1 failed, 1 skipped" in page
    assert len(gather_figures(Snapshot(cats.uri)).sample) == 9


def test_a_result_evaluates_and_gives_probabilities_after_its_folder_is_gone(cats):
    result = Result(Result.read(cats.folder).summary, cats.uri, stays=False)
    shutil.rmtree(cats.folder)
    evaluation = result.evaluate("cat", "bold")
    assert (evaluation.rows, evaluation.accuracy, list(evaluation.pictures)) == (8, 7 / 8, ["a.parquet#5"])
    shares = result.probabilities("bold")
    assert list(shares["Yes"][:8]) == YES["bold"] and list(shares["No"].isna()) == [False] * 9 + [True] * 2
    assert "<em>skipped</em>" in result._repr_html_() and len(result) == 12


@pytest.mark.parametrize("values", [[True, False], [1, 0], [1.0, 0.0], ["TRUE", "false"], ["1", "0"], "class labels"])
def test_truth_as_people_store_it_under_the_name_of_its_task(tmp_path, begin, values):
    path = tmp_path / "in/a.parquet"
    write_shard(path, [0, 7, 8], bold=[0, 1, -1] if values == "class labels" else [*values, None])
    if values == "class labels":
        features = {"info": {"features": {"bold": {"_type": "ClassLabel", "names": ["yes", "no"]}}}}
        pq.write_table(pq.read_table(path).replace_schema_metadata({"huggingface": json.dumps(features)}), path)
    found = figures(begin(tasks={"bold": TASKS["bold"]}).index().answer(reply), "bold")
    assert (found["rows"], found["accuracy"], found["rows_without_truth"]) == (2, 1, 1)


def test_text_and_the_fields_of_a_schema(tmp_path, begin):
    truths = ["Main Street", "stop", "kitten", "<b>exit</b>"]
    totals = pa.array([{"total": total} for total in (12, 3, 4, float("nan"))], pa.struct([("total", pa.float64())]))
    write_shard(tmp_path / "in/a.parquet", range(4), sign=truths, bill=totals)
    schema = {"type": "object", "properties": {"total": {"type": ["integer", "null"]}}}
    texts = {
        "read": ["Main Street", " STOP.", "sitting", "exit"],
        "fields": [json.dumps({"total": total}) for total in (12, 30, None, 1)],
    }
    sure = {"confidence": True}
    job = begin(tasks={"read": {"prompt": "Read it."} | sure, "fields": {"prompt": "Total?", "schema": schema} | sure})

    def reply(task, row):
        chance = [0.95, 0.65, 0.55, 0.2][number := row["input.number"]]
        return {"text": texts[task][number], "probabilities": [0.99, chance] if task == "read" else [chance]}

    job.index().answer(reply)
    read = figures(job, "Sign", "read")
    assert (read["accuracy"], read["exact"], read["character_error_rate"]) == (0.5, 0.25, (3 + 7) / 32)
    assert read["edit_similarity"] == pytest.approx((1 + 1 + 4 / 7 + 4 / 11) / 4)
    total = figures(job, "bill.total", "fields.total")
    assert (total["rows"], total["right"], total["rows_without_truth"]) == (3, 1, 1)
    assert read["by_threshold"][0] == {"threshold": 0.5, "rows": 3, "coverage": 3 / 4, "precision": 2 / 3}
    assert total["by_threshold"][1] == {"threshold": 0.6, "rows": 2, "coverage": 2 / 3, "precision": 1 / 2}
    write_report(job.uri, "sign", ["read"])
    assert "<b>exit" not in (job.folder / "_report.html").read_text()
    for task, message in (("fields", "such as fields.total"), ("fields.totl", "did you mean 'total'")):
        with pytest.raises(ConfigError, match=message):
            figures(job, "bill.total", task)


def test_a_truth_that_is_no_plain_number_is_counted_or_refused(tmp_path, begin):
    columns = {
        "single": pa.array([12.1, 1234.5], pa.float32()),
        "raw": [b"12.10", b"1234.5"],
        "grouped": ["12.1", "1,234.5"],
        "german": ["12,1", "1234,5"],
    }
    write_shard(tmp_path / "in/a.parquet", [0, 1], **columns)
    job = begin(tasks={"bill": {"prompt": "Total?", "schema": {"properties": {"total": {"type": "number"}}}}})
    job.index().answer(lambda _, row: {"text": json.dumps({"total": [12.1, 1234.5][row["input.number"]]})})
    found = [figures(job, truth, "bill.total") for truth in ("single", "raw", "grouped")]
    assert [(each["right"], each["rows_unmatchable"]) for each in found] == [(2, 0), (2, 0), (1, 1)]
    with pytest.raises(ConfigError, match="such as '12,1', is a number"):
        figures(job, "german", "bill.total")


def test_only_numbers_are_compared_as_numbers():
    assert matches("7.0", 7) and matches(12.5, "12.50") and matches("\uff21", "a")
    assert not any(matches(*pair) for pair in [("007", "7"), ("seven", 7), (None, "none"), (2**60, 2**60 + 1)])


def test_a_wrong_answer_is_confused_with_the_truth_that_it_would_have_matched():
    def scored(answers, truths):
        return text_scores(answers, truths, list(map(matches, answers, truths)))

    assert scored([True, False, True, None], ["no", "yes", "Yes", "no"]) == {
        "confusion": {"no": {"(other)": 1, "yes": 1}, "yes": {"no": 1, "yes": 1}}
    }
    assert scored(["2.", "1", "7", "2"], [1.0, 1.0, 2.0, 2.0])["confusion"] == {
        "1.0": {"1.0": 1, "2.0": 1},
        "2.0": {"(other)": 1, "2.0": 1},
    }


def test_what_cannot_be_scored_is_refused(cats):
    for arguments, message in [
        (["cat"], "--task with one of shy, bold"),
        (["cat", "other"], "no task 'other'"),
        (["cats", "shy"], "did you mean 'cat'"),
        (["shy", "shy"], "names the column 'shy'"),
        (["source", "shy"], "No truth, such as 'a.parquet', is a choice"),
        (["media_keys", "shy"], "it is a list"),
        (["error.code", "shy"], "1 failed, 1 skipped, 9 without truth, 1 waiting"),
        (["cat", "shy", "bold", "shy"], "At most two"),
    ]:
        with pytest.raises(ConfigError, match=message):
            figures(cats, *arguments)
