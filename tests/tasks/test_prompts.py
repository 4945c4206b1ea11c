"""Examples, samples and thoughts, through whole jobs with stand-in engines."""

import json

import pyarrow as pa
import pytest

from pipeline.config.jobfile import load_job
from pipeline.planning.resolved import ResolvedJob
from pipeline.report import write_report
from pipeline.sources import discover
from pipeline.stages.requests import build_requests
from pipeline.stages.scan import scan_shard
from pipeline.tasks.corrections import may_be_misworded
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
    models = {name: write_checkpoint(name, tmp_path_factory.mktemp(name)) for name in ("qwen3_5", "inkling", "kimi_vl")}
    return models | {"thinker": write_checkpoint("qwen3_5", tmp_path_factory.mktemp("thinker"), thinks=True)}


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
@pytest.mark.slow
def test_reasoning_goes_apart_from_the_answer(tmp_path, models, family, thought, task, written, expected):
    value, info = answer_with(tmp_path, models[family], thought + written, thinking=True, **task)
    assert (value, info["reasoning"], info["error"]) == (expected, "I see cats. Two.", None)


def test_a_thought_in_plain_text_goes_apart_too(tmp_path, models):
    value, info = answer_with(tmp_path, models["kimi_vl"], "◁think▷I see cats.◁/think▷Two.")
    assert (value, info["reasoning"]) == ("Two.", "I see cats.")


def test_an_answer_ends_with_its_turn(tmp_path, models):
    value, info = answer_with(tmp_path, models["kimi_vl"], "Two.<|im_end|><|im_user|>And dogs?")
    assert (value, info["finish_reason"]) == ("Two.", "stop")


def requests_of(folder, model, tasks, variables=None):
    job = stand_in_job(folder, model, tasks=tasks)
    job = load_job(job, {"model.chat_template_kwargs": variables or {}})
    [shard] = discover(job.input)
    resolved = ResolvedJob.resolve(job)
    return resolved, build_requests(scan_shard(shard, job).table, resolved).to_pylist()


@pytest.mark.parametrize("family", ["thinker", "inkling"])
@pytest.mark.parametrize(("max_tokens", "thinks"), [(64, False), (256, False), (257, True)])
def test_a_model_thinks_by_default_only_where_there_is_room(tmp_path, models, family, max_tokens, thinks):
    write_shard(tmp_path / "in/a.parquet", [1])
    task = {"prompt": "Describe the photo.", "max_tokens": max_tokens}
    tasks = {"unset": task, "same": task | {"thinking": thinks}, "other": task | {"thinking": not thinks}}
    _, (unset, same, other) = requests_of(tmp_path, models[family], tasks)
    assert unset["key"] == same["key"] != other["key"]


def test_a_rows_own_max_tokens_is_its_room(tmp_path, models):
    (tmp_path / "in").mkdir()
    bodies = [{"messages": [{"role": "user", "content": "Why?"}], "max_tokens": most} for most in (64, 4096)]
    lines = (json.dumps({"custom_id": str(at), "body": body}) for at, body in enumerate(bodies))
    (tmp_path / "in/a.jsonl").write_text("\n".join(lines))
    resolved, requests = requests_of(tmp_path, models["thinker"], {"a": {}})
    assert [resolved.family.thought.is_open(request["tokens"]) for request in requests] == [False, True]


def test_the_models_own_switch_is_obeyed_without_room(tmp_path, models):
    write_shard(tmp_path / "in/a.parquet", [1])
    tasks = {"a": {"prompt": "Why?", "max_tokens": 8}}
    resolved, [request] = requests_of(tmp_path, models["thinker"], tasks, {"enable_thinking": True})
    assert resolved.family.thought.is_open(request["tokens"])


@pytest.mark.parametrize("task", [{"choices": ["yes", "no"]}, {"schema": SCHEMA}])
def test_choices_and_schemas_follow_the_tokens_of_an_empty_thought(tmp_path, models, task):
    write_shard(tmp_path / "in/a.parquet", [1])
    tasks = {"unset": {"prompt": "Cats?"} | task, "off": {"prompt": "Cats?", "thinking": False} | task}
    resolved, requests = requests_of(tmp_path, models["thinker"], tasks)
    unset, off = (
        [*request["tokens"], *(own.choices[0] if "choices" in task else own.lead)]
        for request, own in zip(requests, resolved.tasks.values(), strict=True)
    )
    assert unset == off


@pytest.mark.parametrize(
    ("model", "task", "suspect"),
    [
        ("qwen3_5", {"prompt": "{{ title | default('?') }} {{ count }}", "system": "Be brief."}, False),
        ("qwen3_5", {"prompt": "{{ weight }}"}, True),
        ("qwen3_5", {"prompt": "{{ tags }}"}, True),
        ("qwen3_5", {"prompt": "{{ range }}"}, True),
        ("qwen3_5", {"prompt": "{{ title | tojson }}"}, True),
        ("qwen3_5", {"prompt": "{% if title is not none %}?{% endif %}"}, True),
        ("thinker", {"max_tokens": 64}, True),
        ("thinker", {"max_tokens": 2048}, False),
        ("thinker", {"choices": ["a", "b"]}, True),
        ("kimi_vl", {}, True),
        ("kimi_vl", {"choices": ["a", "b"]}, False),
    ],
)
def test_only_requests_that_a_release_could_have_misworded_are_suspect(tmp_path, models, model, task, suspect):
    resolved = ResolvedJob.resolve(
        load_job(stand_in_job(tmp_path, models[model], tasks={"a": {"prompt": "Why?"} | task}))
    )
    row = {"title": "Mug", "count": 1, "weight": 0.5, "tags": ["red"], "range": "Coast"}
    assert may_be_misworded(resolved.tasks["a"], pa.Table.from_pylist([row]).schema) == suspect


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
