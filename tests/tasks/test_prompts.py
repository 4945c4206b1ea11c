"""Examples, samples and thoughts, through whole jobs with stand-in engines."""

import json

import pytest

from pipeline.report import write_report
from tests.support.checkpoints import write_checkpoint
from tests.support.jobs import Oracle, picture, stand_in_job, write_shard
from tests.support.local import run_locally
from tests.tasks.scripted import BACKEND


def test_examples_come_between_the_system_turn_and_the_row(tmp_path, cheap_model):
    write_shard(tmp_path / "in/a.parquet", [1, 2, 1])
    (tmp_path / "seven.png").write_bytes(picture(7))
    examples = [
        {"prompt": "First {{ x }}?", "answer": "Seven.", "media": str(tmp_path / "seven.png")},
        {"prompt": "Second?", "answer": "None."},
    ]
    tasks = {"shown": {"system": "Be brief.", "prompt": "Third?", "examples": examples}, "plain": {"prompt": "Which?"}}
    job, oracle = stand_in_job(tmp_path, cheap_model, tasks=tasks), Oracle(cheap_model)
    summary, rows = run_locally(job)
    assert (summary.media_encoded, summary.requests_generated) == (3, 4)
    for row in rows:
        assert oracle.matches(row["shown"], 7, row["number"]) and oracle.matches(row["plain"], row["number"])
        text = json.loads(row["shown"])["prompt"]
        places = [
            text.index(words) for words in ("Be brief.", "First {{ x }}?", "Seven.", "Second?", "None.", "Third?")
        ]
        assert places == sorted(places)

    (tmp_path / "seven.png").write_bytes(picture(8))
    summary, rows = run_locally(job, {"run.update": True})
    assert summary.requests_generated == 2 and oracle.matches(rows[0]["shown"], 8, 1)


def test_samples_are_independent_repeatable_and_added_to(tmp_path, cheap_model):
    write_shard(tmp_path / "in/a.parquet", [1, 1, 2])
    tasks = {"first": {"prompt": "A?"}, "many": {"prompt": "B?", "temperature": 1, "n": 2}, "last": {"prompt": "C?"}}
    job, oracle = stand_in_job(tmp_path, cheap_model, tasks=tasks), Oracle(cheap_model)
    _, two = run_locally(job)
    summary, three = run_locally(job, {"tasks.many.n": 3, "run.update": True})
    assert summary.requests_generated == 3
    assert [row["many"][:2] for row in three] == [row["many"] for row in two]
    assert len({json.loads(text)["seed"] for row in three for text in row["many"]}) == 9
    assert all(oracle.matches(text, row["number"]) for row in three for text in [*row["many"], row["last"]])
    assert [row["many_info"]["completion_tokens"] for row in three] == [3, 3, 3]
    assert "B?" in open(write_report(job["output"]["uri"])).read()  # noqa: SIM115


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: write_checkpoint(name, tmp_path_factory.mktemp(name)) for name in ("qwen3_5", "inkling", "kimi_vl")}


QWEN = "I see cats. Two.</think>\n\n"
INKLING = "<|content_thinking|>I see cats. Two.<|end_message|><|message_model|><|content_text|>"
SCHEMA = {"properties": {"cats": {"type": "integer"}}}


def answer_with(tmp_path, model, script, **task):
    write_shard(tmp_path / "in/a.parquet", [1])
    sections = {
        "engine": {"backend": BACKEND, "args": {"script": script}},
        "tasks": {"a": {"prompt": "How many?"} | task},
    }
    _, [row] = run_locally(stand_in_job(tmp_path, model, **sections), {"model.trust_remote_code": True})
    return row["a"], row["a_info"]


@pytest.mark.parametrize(("family", "thought"), [("qwen3_5", QWEN), ("inkling", INKLING)])
@pytest.mark.parametrize(
    ("task", "written", "expected"),
    [
        ({}, "Two. Both sleep.", "Two. Both sleep."),
        ({"stop": ["."]}, "Two. Both sleep.", "Two"),
        ({"schema": SCHEMA}, '{"cats": 2}', {"cats": 2}),
        ({"choices": ["two", "none"]}, "", "two"),
    ],
    ids=["text", "stop", "schema", "choices"],
)
def test_reasoning_goes_apart_from_the_answer(tmp_path, models, family, thought, task, written, expected):
    value, info = answer_with(tmp_path, models[family], thought + written, thinking=True, **task)
    assert (value, info["reasoning"], info["error"]) == (expected, "I see cats. Two.", None)


def test_a_thought_in_plain_text_goes_apart_too(tmp_path, models):
    value, info = answer_with(tmp_path, models["kimi_vl"], "◁think▷I see cats.◁/think▷Two.")
    assert (value, info["reasoning"]) == ("Two.", "I see cats.")


def test_without_thinking_there_is_no_reasoning(tmp_path, models):
    value, info = answer_with(tmp_path, models["qwen3_5"], "Two.", thinking=False)
    assert (value, info["reasoning"]) == ("Two.", None)


@pytest.mark.parametrize("task", [{}, {"stop": ["!"]}])
def test_a_thought_that_never_ends_is_an_error_and_is_kept(tmp_path, models, task):
    value, info = answer_with(tmp_path, models["qwen3_5"], "I see cats. " * 50, thinking=True, max_tokens=20, **task)
    assert (value, info["finish_reason"], info["error"]["code"]) == (None, "length", "unfinished_thought")
    assert info["reasoning"].startswith("I see")


def test_json_that_is_cut_short_is_null_and_its_text_is_kept(tmp_path, cheap_model):
    value, info = answer_with(tmp_path, cheap_model, '{"cats": 1234567890}', schema=SCHEMA, max_tokens=5)
    assert (value, info["finish_reason"], info["error"]["code"]) == (None, "length", "invalid_answer")
    assert info["text"].startswith('{"')
