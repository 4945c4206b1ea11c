import base64
import json

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from pipeline.errors import ConfigError
from pipeline.report import export_batch
from tests.support.jobs import picture, run_command, write_shard

ONE_TASK = {"reply": {}}


def chat(custom_id, text, **body):
    url = "data:image/png;base64," + base64.b64encode(picture(1)).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    body = {"model": "other", "messages": [{"role": "user", "content": content}]} | body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body})


def echo(task, row):
    text = json.loads(row["messages"])[-1]["content"][-1]["text"]
    fields = {
        "text": f"{task}: {text}",
        "completion_tokens": 3,
        "finish_reason": "length" if "long" in text else "skipped" if text == "skip" else "stop",
    }
    return None if text == "later" else fields


@pytest.fixture
def export(tmp_path, begin):
    def export(requests, tasks=ONE_TASK, task=None, file="results.jsonl"):
        (tmp_path / "in/batch.jsonl").write_text("\n".join(requests) + "\n")
        job = begin(tasks=tasks).index().answer(echo).publish()
        counts = export_batch(job.uri, str(tmp_path / file), task)
        return counts, [json.loads(line) for line in (tmp_path / file).read_text().splitlines()]

    return export


@pytest.mark.parametrize("in_memory_bytes", [1 << 20, 1])
def test_every_request_gets_its_own_line_in_order(export, cheap_model, monkeypatch, in_memory_bytes):
    monkeypatch.setattr("pipeline.report.export._IN_MEMORY_BYTES", in_memory_bytes)
    text = 'caf\u00e9 "x"\n\u2028'
    requests = [chat("007", text), chat("copy", text), chat("many", "x", n=2), "{broken", chat("cut", "long")]
    counts, lines = export(requests)
    assert (counts["answered"], counts["failed"], counts["waiting"]) == (3, 2, 0)
    assert [line["custom_id"] for line in lines] == ["007", "copy", "many", None, "cut"]
    assert len({line["id"] for line in lines}) == 5
    assert lines[2]["response"] is None and lines[2]["error"]["code"] == "unsupported_setting"
    assert [(lines[at]["response"]["status_code"], lines[at]["error"]) for at in (0, 1, 4)] == [(200, None)] * 3
    first, copy, cut = (ChatCompletion.model_validate(lines[at]["response"]["body"], strict=True) for at in (0, 1, 4))
    assert first.choices[0].message.content == copy.choices[0].message.content == f"reply: {text}"
    assert (first.choices[0].finish_reason, cut.choices[0].finish_reason) == ("stop", "length")
    assert first.usage.total_tokens == 10 and first.model == str(cheap_model)


def test_a_request_to_the_responses_endpoint_gets_a_response(export):
    requests = [
        json.dumps({"custom_id": text, "method": "POST", "url": "/v1/responses", "body": {"input": text}})
        for text in ("hello", "long")
    ]
    whole, cut = (Response.model_validate(line["response"]["body"]) for line in export(requests)[1])
    assert (whole.output_text, whole.status, whole.usage.output_tokens) == ("reply: hello", "completed", 3)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_running_job_exports_what_is_settled(export):
    counts, lines = export([chat("a", "later"), chat("b", "now")])
    assert (counts["answered"], counts["waiting"], [line["custom_id"] for line in lines]) == (1, 1, ["b"])


def test_a_skipped_request_gets_an_error_in_place_of_an_empty_answer(export):
    [line] = export([chat("a", "skip")])[1]
    assert (line["response"], line["error"]["code"]) == (None, "skipped")


def test_one_of_several_tasks_must_be_named(export):
    tasks = {"first": {}, "second": {"system": "Be brief."}}
    for task in (None, "third"):
        with pytest.raises(ConfigError, match="--task with one of first, second"):
            export([chat("a", "hi")], tasks, task)
    [line] = export([chat("a", "hi")], tasks, "second")[1]
    assert line["response"]["body"]["choices"][0]["message"]["content"] == "second: hi"


@pytest.mark.parametrize(
    ("file", "message"),
    [("in/batch.jsonl", "is the job's input"), ("out/results.jsonl", "read as Parquet"), ("in", "cannot be written")],
)
def test_a_file_that_would_do_harm_is_refused(export, tmp_path, file, message):
    with pytest.raises(ConfigError, match=message):
        export([chat("a", "hi")], file=file)
    assert (tmp_path / "in/batch.jsonl").read_text() == chat("a", "hi") + "\n"


def test_other_input_is_refused(tmp_path, begin):
    write_shard(tmp_path / "in/a.parquet", [1])
    with pytest.raises(ConfigError, match="no custom_id"):
        export_batch(begin().index().uri, str(tmp_path / "results.jsonl"))


@pytest.mark.slow
def test_the_commands(export, tmp_path):
    export([chat("a", "hi"), chat("b", "later")])
    exported = run_command("export", tmp_path / "out", tmp_path / "again.jsonl", "--json")
    assert json.loads(exported.stdout) == {"file": f"{tmp_path}/again.jsonl", "answered": 1, "failed": 0, "waiting": 1}
    assert run_command("report", tmp_path / "out").stdout == f"{tmp_path}/out/_report.html\n"
    assert "reply: hi" in (tmp_path / "out/_report.html").read_text()
