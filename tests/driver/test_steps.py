"""Tasks that skip rows, read one another's answers, try again, or name their own models."""

import json
import shutil
from collections import Counter

import pytest
from PIL import Image
from skimage import data

from pipeline.checks.preview import preview_rows
from pipeline.config.jobfile import load_job
from pipeline.errors import ConfigError
from tests.support import by_rule
from tests.support.checkpoints import write_checkpoint
from tests.support.jobs import read_output, run_command, save_job, stand_in_job, write_shard
from tests.support.local import plan_locally, run_locally

pytestmark = pytest.mark.slow

KIND = {"prompt": "Kind? {{ hint }}", "choices": ["Receipt", "Letter"]}
TOTAL = {"prompt": "Say total of {{ tasks.kind }} {{ number }}.", "when": "tasks.kind == 'Receipt'"}
CHECK = {"prompt": "Say checked {{ tasks.total }}."}


@pytest.fixture
def job(tmp_path, cheap_model):
    """Twenty rows in four shards. A fifth of them are receipts."""
    for shard in range(4):
        numbers = range(5 * shard, 5 * shard + 5)
        hints = ["pick Receipt" if number % 5 == 0 else "pick Letter" for number in numbers]
        write_shard(tmp_path / "in" / f"{shard}.parquet", numbers, hint=hints)
    engine = {"backend": by_rule.BACKEND, "args": {"log": str(tmp_path / "seen")}}
    tasks = {"kind": KIND, "total": TOTAL, "check": CHECK}
    return stand_in_job(tmp_path, cheap_model, engine=engine, tasks=tasks, run={"wave_shards": 1})


def assert_three_levels(rows):
    assert [row["number"] for row in rows] == list(range(20))
    for row in rows:
        assert row["error"] is None
        if row["number"] % 5 == 0:
            assert (row["kind"], row["check"]) == ("Receipt", f"checked total of Receipt {row['number']}")
        else:
            assert (row["kind"], row["total"], row["check"]) == ("Letter", None, None)
            assert row["total_info"]["finish_reason"] == row["check_info"]["finish_reason"] == "skipped"


def test_a_later_task_is_asked_of_exactly_the_rows_that_pass(job):
    summary, rows = run_locally(job)
    assert_three_levels(rows)
    assert (summary.requests_generated, summary.requests, summary.rows_failed) == (20 + 4 + 4, 28, 0)
    assert summary.tasks == {"total": {"skipped": 16}, "check": {"skipped": 16}}
    assert run_locally(job)[0].requests_generated == 0


def test_changing_a_later_task_asks_that_task_alone_and_those_that_read_it(job):
    run_locally(job)
    summary, rows = run_locally(job, {"tasks.check.prompt": "Say seen {{ tasks.total }}.", "run.update": True})
    assert (summary.requests_generated, rows[5]["check"]) == (4, "seen total of Receipt 5")
    summary, rows = run_locally(job, {"tasks.total.when": "number < 2", "run.update": True})
    assert (summary.requests_generated, rows[1]["check"], rows[5]["check"]) == (2, "checked total of Letter 1", None)


def test_the_order_in_the_job_file_does_not_matter(job):
    job["tasks"] = dict(reversed(job["tasks"].items()))
    assert_three_levels(run_locally(job, {"run.wave_shards": 4})[1])


def test_a_failed_earlier_task_is_named_downstream(job):
    job["tasks"]["total"] = TOTAL | {"prompt": "{{ 'refuse' if number == 5 else 'Say fine.' }}"}
    summary, rows = run_locally(job, {"run.wave_shards": 4})
    assert [row["number"] for row in rows if row["error"]] == [5] and summary.rows_failed == 1
    assert rows[5]["error"]["code"] == "refused"
    error = rows[5]["check_info"]["error"]
    assert error["code"] == "earlier_task_failed" and "'total'" in error["message"]


def test_a_later_task_can_go_on_after_a_skip_or_a_failure(job):
    job["tasks"] = {
        "first": {"prompt": "{{ 'refuse' if number == 1 else 'Say 7.' }}", "when": "number < 2"},
        "shown": {"prompt": "Say {{ 'failed' if tasks.first_info.error else tasks.first | default('nothing') }}."},
        "absent": {"prompt": "Say yes.", "when": "number != 1 and tasks.first is none"},
        "unequal": {"prompt": "Say yes.", "when": "number != 1 and tasks.first != '8'"},
        "broken": {"prompt": "Say yes.", "when": "number != 2 or hint > 3"},
    }
    _, rows = run_locally(job, {"input.limit": 3})
    got = [(row["shown"], row["absent"], row["unequal"]) for row in rows]
    assert got == [("7", None, "yes"), ("failed", None, None), ("nothing", "yes", None)]
    assert rows[2]["error"]["code"] == "bad_condition"


def test_near_copies_share_the_first_answer_and_each_goes_on_from_it(job, tmp_path):
    shutil.rmtree(tmp_path / "in")
    (tmp_path / "in").mkdir()
    photo = Image.fromarray(data.chelsea())
    photo.save(tmp_path / "in" / "a.png")
    photo.save(tmp_path / "in" / "b.jpg")
    job["tasks"] = {"first": {"prompt": "Say one."}, "second": {"prompt": "Say {{ tasks.first }} more."}}
    summary, rows = run_locally(job, {"dedupe.near": "reuse"})
    assert [(row["second"], row["copies"]) for row in rows] == [("one more", 2)] * 2
    assert summary.requests_generated == 3 and run_locally(job, {"dedupe.near": "reuse"})[0].requests_generated == 0


def test_pictures_are_filtered_by_their_measures_before_any_model_sees_them(job):
    job |= {"media": {"measure": True}, "tasks": {"caption": {"prompt": "Say x.", "when": "media_info[0].height > 24"}}}
    plan = plan_locally(job)
    assert (plan.tasks, plan.requests_to_generate) == ({"caption": {"skipped": 7}}, 13)
    summary, rows = run_locally(job)
    assert (summary.media_encoded, summary.requests_generated, summary.failure) == (13, 13, None)
    assert all((row["caption"] is None) == (row["media_info"][0]["height"] == 24) for row in rows)


def test_a_plan_counts_what_waits_and_follows_the_answers_that_are_stored(job):
    plan = plan_locally(job)
    assert (plan.requests_to_generate, plan.requests_waiting) == (20, 40)
    run_locally(job | {"tasks": {"kind": KIND}})
    plan = plan_locally(job)
    assert (plan.requests_to_generate, plan.requests_waiting, plan.tasks["total"]) == (4, 4, {"skipped": 16})


def test_peek_shows_what_is_skipped_and_what_waits(job):
    job["tasks"]["odd"] = {"prompt": "Odd.", "when": "number is odd"}
    first, second = (row.as_record() for row in preview_rows(load_job(job, {}), 2))
    assert (first["skipped"], second["skipped"], first["waiting"]) == (["odd"], [], ["total", "check"])
    assert second["prompts"] == {"kind": "Kind? pick Letter", "odd": "Odd."} | {
        "total": TOTAL["prompt"],
        "check": CHECK["prompt"],
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": KIND | {"when": "tasks.check"}}, "in a circle"),
        ({"total": TOTAL | {"when": "tasks.total"}}, "circle: 'total', which reads 'total'"),
        ({"total": TOTAL | {"when": "tasks.kinds == 'Receipt'"}}, "did you mean 'kind'"),
        ({"total": TOTAL | {"when": "tasks.kind == 'receipt'"}}, "did you mean 'Receipt'"),
        ({"total": TOTAL | {"when": "tasks[hint]"}}, "must name each task"),
        ({"total": TOTAL | {"when": "numbr > 3"}}, "did you mean 'number'"),
        ({"total": TOTAL | {"when": "media_info[0].width > 3"}}, "set media.measure"),
        ({"total": TOTAL | {"when": "number >"}}, "tasks.total.when"),
    ],
)
def test_what_would_skip_or_fail_every_row_is_refused_before_any_is_asked(job, tmp_path, change, message):
    job["tasks"] |= change
    with pytest.raises(ConfigError, match=message):
        run_locally(job)
    assert not (tmp_path / "seen").exists()


def test_an_input_column_named_tasks_keeps_its_meaning(job, tmp_path):
    shutil.rmtree(tmp_path / "in")
    write_shard(tmp_path / "in" / "0.parquet", [1], tasks=[{"kind": "mine"}])
    _, [row] = run_locally(job | {"tasks": {"kind": {"prompt": "Say {{ tasks.kind }}."}}})
    assert row["kind"] == "mine"


def test_an_answer_stays_text_in_a_later_prompt(job):
    job["tasks"] = {"first": {"prompt": "Say {{ '{{ 7 * 7 }}' }}."}, "second": {"prompt": "Say <{{ tasks.first }}>."}}
    assert run_locally(job, {"input.limit": 1})[1][0]["second"] == "<{{ 7 * 7 }}>"


def test_only_bad_answers_are_tried_again_each_time_with_the_next_change(job):
    prompt = "{{ ['Say fine.', 'need 20', 'need 99', 'loop', 'Say fine.'][number % 5] }}"
    retry = [{"max_tokens": 32}, {"max_tokens": 32, "repetition_penalty": 1.2}]
    job["tasks"] = {"text": {"prompt": prompt, "max_tokens": 8, "retry": retry}}
    summary, rows = run_locally(job)
    got = [(row["text"], row["text_info"]["attempts"], row["text_info"]["finish_reason"]) for row in rows]
    assert got == [("fine", 1, "stop"), ("whole", 2, "stop"), ("cut", 3, "length"), ("whole", 3, "stop"), got[0]] * 4
    assert (summary.requests_generated, summary.tasks["text"]["retried"]) == (40, 20)
    assert run_locally(job, {"tasks.text.retry": retry[:1], "run.update": True})[0].requests_generated == 0


def test_an_answer_that_fails_its_schema_is_tried_again(job):
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    job["tasks"] = {"value": {"prompt": "mend", "schema": schema, "retry": [{"temperature": 0.5}]}}
    summary, [row] = run_locally(job, {"input.limit": 1})
    assert (row["value"], row["value_info"]["attempts"], summary.rows_failed) == ({"a": 1}, 2, 0)


@pytest.fixture(scope="module")
def other_model(tmp_path_factory, cheap_model):
    """The same weights in other bytes, which make another model."""
    folder = shutil.copytree(cheap_model, tmp_path_factory.mktemp("models") / "small")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"small": True}))
    return {"name": str(folder)}


def turns(folder):
    """Each stretch of requests to one model: whether it is the small one, and how many."""
    stretches = []
    for small in by_rule.models_asked(folder):
        if not stretches or stretches[-1][0] != small:
            stretches.append([small, 0])
        stretches[-1][1] += 1
    return stretches


def test_each_model_takes_one_turn_over_the_rows_that_need_it(job, tmp_path, other_model):
    job["tasks"]["kind"] = KIND | {"model": other_model}
    summary, rows = run_locally(job)
    assert_three_levels(rows)
    assert turns(tmp_path / "seen") == [[True, 20], [False, 8]]
    assert summary.requests_generated == 28 and run_locally(job)[0].requests_generated == 0


def test_a_task_takes_pictures_at_its_own_size_and_a_plan_counts_those_scaled_down(tmp_path):
    model = write_checkpoint("qwen3_5", tmp_path / "qwen")
    (tmp_path / "in").mkdir()
    Image.effect_noise((512, 512), 50).save(tmp_path / "in" / "page.png")
    tasks = {"glance": {"prompt": "Look.", "max_pixels": 256 * 256}, "read": {"prompt": "Look."}}
    tasks = {name: task | {"max_tokens": 1} for name, task in tasks.items()}
    job = stand_in_job(tmp_path, model, tasks=tasks, engine={"backend": "transformers"})
    plan = plan_locally(job)
    assert (plan.media_to_encode, plan.media_scaled_down) == (2, 1)
    _, [row] = run_locally(job)
    assert row["read_info"]["prompt_tokens"] - row["glance_info"]["prompt_tokens"] == 16 * 16 - 8 * 8


def test_a_cascade_asks_the_large_model_where_the_small_one_is_unsure(job, tmp_path, other_model):
    """The small model is unsure, and wrong, on a quarter of the rows."""
    shutil.rmtree(tmp_path / "in")
    for shard in range(3):
        numbers = range(40 * shard, 40 * shard + 40)
        hints = ["pick Letter, hard" if number % 4 == 0 else "pick Receipt" for number in numbers]
        write_shard(tmp_path / "in" / f"{shard}.parquet", numbers, hint=hints)
    cascade = {"model": other_model, "agreement": 0.9, "sample": 40}
    job["tasks"] = {"kind": KIND | {"cascade": cascade}, "total": TOTAL}
    summary, rows = run_locally(job)
    assert [row["kind"] for row in rows] == ["Letter", "Receipt", "Receipt", "Receipt"] * 30
    escalated = Counter((row["kind"], row["kind_info"]["escalated"]) for row in rows)
    assert escalated["Letter", True] == 30 and 20 <= escalated["Receipt", True] < 40  # the sample
    large = 30 + escalated["Receipt", True]
    assert summary.tasks["kind"] == {"skipped": 0, "cheap": 120 - large, "escalated": large}
    assert turns(tmp_path / "seen") == [[True, 120], [False, large + 90]]

    summary, again = run_locally(job, {"tasks.total.prompt": "Say other.", "run.update": True})
    assert summary.requests_generated == 90 and [row["kind_info"] for row in again] == [
        row["kind_info"] for row in rows
    ]


@pytest.mark.ray
def test_on_ray_an_engine_loads_once_for_all_levels(job, tmp_path, other_model):
    job["tasks"] |= {"other": {"prompt": "Say {{ tasks.check }} too.", "model": other_model}}
    done = run_command("run", save_job(tmp_path, job), "--json", "--set", "run.wave_shards=2")
    assert done.returncode == 0, done.stderr
    rows, summary = read_output(tmp_path / "out"), json.loads(done.stdout)
    assert_three_levels(rows)
    assert rows[5]["other"] == "checked total of Receipt 5 too"
    assert (summary["engine_loads"], summary["requests_generated"]) == (2, 32)
    assert turns(tmp_path / "seen") == [[False, 28], [True, 4]]
