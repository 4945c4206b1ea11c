import json

import numpy as np
import pytest

import pipeline
from pipeline.config.jobfile import load_job, parse_setting
from pipeline.errors import ConfigError
from tests.sources.helpers import write

TEXT = """\
input: {uri: photos, limit: 1_000}
encoder:
engine:
  replicas: [1, 4]
  args: {eager: true, share: 1e-1, name: "7", mode: off, nothing: null}
tasks:
  no: &base
    prompt: 12
    choices: [yes, no, null, 007, 1.50]
  café:
    <<: *base
    prompt: |
      Décris
      {{ title }}
    stop: "\\n"
"""
JOB = {
    "input": {"uri": "photos", "limit": 1000},
    "engine": {
        "replicas": (1, 4),
        "args": {"eager": True, "share": 0.1, "name": "7", "mode": "off", "nothing": None},
    },
    "tasks": {
        "no": {"prompt": "12", "choices": ["yes", "no", "null", "007", "1.50"]},
        "café": {"prompt": "Décris\n{{ title }}\n", "choices": ["yes", "no", "null", "007", "1.50"], "stop": ["\n"]},
    },
}


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode("utf-16-le"),
        f"---\n{TEXT}---\n",
        json.dumps(JOB, indent="\t"),
    ],
    ids=["plain", "mark", "utf-16 crlf", "unmarked cr", "separators", "json"],
)
def test_files_as_people_save_them(tmp_path, content):
    job = load_job(write(tmp_path / "job.yaml", content))
    assert job == load_job(JOB)
    assert job.tasks["no"].choices == ("yes", "no", "null", "007", "1.50")
    assert type(job.tasks["no"].prompt) is type(job.engine.args["name"]) is str


def test_settings_take_the_type_of_their_field_and_later_ones_win():
    settings = [
        "tasks={a: {max_tokens: 3}}",
        "tasks.a.prompt=Say: hi {{ x }} # a=b",
        "tasks.a.system=[draft] 12",
        "tasks.a.choices=[yes, no]",
        "input.limit=null",
        "input.exclude=*.tmp",
        "engine.replicas=2",
        "engine.args.sizes=[1, 2]",
    ]
    job = load_job(JOB, dict(map(parse_setting, settings)))
    task = job.tasks["a"]
    assert (list(job.tasks), task.max_tokens, task.choices) == (["a"], 3, ("yes", "no"))
    assert (task.prompt, task.system) == ("Say: hi {{ x }} # a=b", "[draft] 12")
    assert (job.input.limit, job.input.exclude, job.engine.replicas) == (None, ("*.tmp",), 2)
    assert job.engine.args["sizes"] == [1, 2]
    assert JOB["input"]["limit"] == 1000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "input is missing"),
        ("input: {uri: }", "input.uri is missing"),
        ("input: photos", "input must be a mapping with keys such as uri"),
        ("input: {url: a}", "did you mean 'input.uri'"),
        ("input: {uri: a}\noutput: {uri: b, format: csv}", "the keys here are uri, state"),
        ("input: {uri: a}\nmodel: {name: b, format: gguf}", "the keys here are name, revision"),
        ("input: {uri: a}\nmodel: {name: b, temperature: 1}", "did you mean 'tasks.NAME.temperature'"),
        ("input: {uri: a}\nengine:\n  replicas:\xa03", "no-break spaces"),
        ("imput: {uri: a}", "did you mean 'input'"),
        ("input: {uri: a, Limit: 1}", "did you mean 'input.limit'"),
        ("input: {uri: a}\nprompt: Hi", "did you mean 'tasks.NAME.prompt'"),
        ("input: {uri: a}\ninput: {uri: b}", "Line 2 of .* 'input' a second time"),
        ("input: {uri: a, limit: 1.5}", "input.limit must be a whole number of 1 or more, not '1.5'"),
        ("input: {uri: a}\nengine: {tensor_parallel: 0}", "engine.tensor_parallel must be a whole number of 1 or more"),
        ("input: {uri: a}\nengine: {request_timeout: .nan}", "engine.request_timeout must be a number above 0"),
        ("input: {uri: a}\ntasks: {b: {top_p: 0}}", "tasks.b.top_p must be a number above 0 and at most 1, not '0'"),
        ("input: {uri: a}\ntasks: {b: {examples: [{prompt: c}]}}", r"tasks.b.examples\[0\].answer is missing"),
        ("input: {uri: a, limit: true}", "input.limit must be a whole number"),
        ("input: {uri: a, sample: .nan}", "input.sample must be a number"),
        ("input: {uri: a}\ndedupe: {by: hash}", "one of pixels, bytes"),
        ("input: {uri: a}\nencoder: {replicas: [1, 2, 3]}", "a whole number or a list of 2"),
        ("tasks:\n  a:\n    prompt: {{ title }}", "Line 3 .* put it in quotes"),
        ("tasks:\n  a:\n    prompt: Say: hi", "Line 3 .* put quotes round"),
        ("input:\n\turi: a", "Line 2 .* tabs"),
        ("input: {uri: a}\n---\ninput: {uri: b}", "2 YAML documents"),
        ("input: &a [*a]", "nests or repeats"),
        ("- a\n- b", "must hold sections"),
        ("input: {uri: café}".encode("cp1252"), "not UTF-8"),
    ],
)
def test_mistakes_get_one_line_that_names_them(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load_job(write(tmp_path / "job.yaml", text))
    assert "\n" not in str(caught.value)


def test_python_values_are_not_coerced():
    for overrides in ({"input.limit": "5"}, {"input.limit": True}, {"tasks.a.prompt": 12}, {"input.uri.x": 1}):
        with pytest.raises(ConfigError):
            load_job(JOB, overrides)


def test_a_limit_passed_to_ask_is_checked_like_any_setting():
    with pytest.raises(ConfigError, match=r"input\.limit must be a whole number of 1 or more, not 0"):
        pipeline.ask(["a.png"], "What?", model="a/b", limit=0)
    assert type(load_job(JOB, {"input.limit": np.int64(5)}).input.limit) is int


def test_a_missing_file_or_equals_sign_is_named(tmp_path):
    with pytest.raises(ConfigError, match="does not exist"):
        load_job(tmp_path / "job.yaml")
    with pytest.raises(ConfigError, match=r"key\.path=value"):
        parse_setting("input.limit")
