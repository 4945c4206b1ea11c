"""`peek` shows all that a row is asked, and refuses what a run would."""

import json
import shutil

import pytest

from pipeline.cli import main
from tests.models.support import run_python
from tests.sources.helpers import jsonl, tar, write
from tests.support.checkpoints import write_checkpoint
from tests.support.jobs import picture, save_job, stand_in_job, write_shard


@pytest.fixture
def peek(tmp_path, capsys):
    def run(job, *flags):
        status = main(["peek", str(save_job(tmp_path, job)), *flags])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def job(tmp_path, cheap_model):
    write_shard(tmp_path / "in/a.parquet", [1], title=["Blue mug"])
    return stand_in_job(tmp_path, cheap_model, tasks={"a": {"prompt": "What is this?"}})


def test_earlier_turns_are_shown(tmp_path, peek):
    turns = [("system", "In French."), ("user", "A?"), ("assistant", "B."), ("user", "C?")]
    path = write(tmp_path / "a.jsonl", jsonl([{"messages": [{"role": role, "content": text} for role, text in turns]}]))
    job = {"input": {"uri": str(path)}, "tasks": {"a": {}}}
    shown = ["  a (system): 'In French.'", "  a (user): 'A?'", "  a (assistant): 'B.'", "  a: 'C?'"]
    assert peek(job)[1].splitlines()[1:] == shown
    record = json.loads(peek(job, "--json")[1])
    assert record["prompts"] == {"a": "C?"}
    assert record["earlier_turns"] == {"a": [{"role": role, "text": text} for role, text in turns[:-1]]}


def test_what_was_left_out_is_counted_apart_from_the_rows(tmp_path, peek):
    write(tmp_path / "in/a.tar", tar([("1.png", picture(1)), (".hidden/2.png", picture(2))]))
    write(tmp_path / "in/notes.docx", b"?")
    status, out, err = peek({"input": {"uri": str(tmp_path / "in")}}, "--json")
    assert (status, [json.loads(line)["source_row"] for line in out.splitlines()]) == (0, [0])
    files, members = err.splitlines()
    assert "Files" in files and "1 .docx" in files
    assert "Members" in members and "1 .png" in members


def test_a_column_in_single_braces_gets_a_warning(job, peek):
    status, out, err = peek(job, "--prompt", 'Is this a {title}? Answer as {"title": 1} or {other}, {{title}}.')
    assert status == 0 and "Is this a {title}?" in out
    [warning] = err.splitlines()
    assert "holds {title}" in warning and "double braces" in warning


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["model.max_pixels=5000"], "does not apply"),
        (["model.chat_template_kwargs.mood=1"], "reads only"),
        (["engine.tensor_parallel=3"], "can take only"),
        (["engine.backend=transformers", "encoder.mode=engine"], "needs vLLM"),
        (["engine.backend=vllm", "engine.args={max_num_seq: 1}"], "max_num_seq is not an argument"),
        (["tasks.a.prompt=null"], "holds no prompts"),
        (["tasks.a.prompt={{ titel }}"], "did you mean 'title'"),
    ],
)
def test_it_refuses_what_a_run_would(job, peek, settings, words):
    status, _, err = peek(job, *(f"--set={setting}" for setting in settings))
    assert status == 2 and words in err


@pytest.mark.parametrize("command", ["run", "peek"])
def test_a_missing_weight_file_is_found_before_any_is_loaded(tmp_path, job, capsys, command):
    model = write_checkpoint("kimi_vl", tmp_path / "model")
    (model / "model-00003-of-00003.safetensors").unlink()
    assert main([command, str(save_job(tmp_path, job)), "--model", str(model)]) == 2
    assert "lacks model-00003-of-00003.safetensors" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_hub_model_is_checked_once_it_is_wholly_in_the_cache(tmp_path, job, peek, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    model = write_checkpoint("kimi_vl", tmp_path / "hub/models--someone--tiny/snapshots" / ("a" * 40))
    write(model.parents[1] / "refs/main", "a" * 40)
    flags = "--model=someone/tiny", "--set=model.max_tiles=2"
    status, _, err = peek(job, *flags)
    assert status == 2 and "max_tiles does not apply" in err
    (model / "model-00003-of-00003.safetensors").unlink()
    status, _, err = peek(job, *flags)
    assert status == 0 and "not checked" in err


def test_it_shows_the_rows_that_the_model_would_refuse(job, peek):
    status, out, _ = peek(job, "--json", "--set=engine.context_length=8")
    assert (status, json.loads(out)["error"]["code"]) == (0, "prompt_too_long")


@pytest.mark.parametrize("model", ["someone/not-downloaded", "/not/on/this/machine", "s3://bucket/model"])
def test_a_model_that_is_not_at_hand_is_said_to_be_unchecked(job, peek, model):
    status, out, err = peek(job, "--model", model)
    assert status == 0 and "What is this?" in out and f"not checked against {model}" in err
    status, _, err = peek(job, "--model", model, "--set=tasks.a.schema={type: object}")
    assert status == 2 and "without properties" in err


WATCH = """
import json, sys
opened = []
sys.addaudithook(lambda event, details: event == "open" and opened.append(str(details[0])))
import pipeline
[row] = pipeline.peek(sys.argv[1], model=sys.argv[2], set={"model.trust_remote_code": True})
heavy = sorted({"ray", "torch", "vllm", "transformers"} & set(sys.modules))
print(json.dumps([row["error"], heavy, [name for name in opened if name.endswith(".safetensors")]]))
"""


@pytest.mark.slow
def test_checking_a_model_loads_nothing_heavy(tmp_path, job, cheap_model):
    models = [
        shutil.copytree(cheap_model, tmp_path / "plain"),
        write_checkpoint("generic", tmp_path / "no_context", text={"max_position_embeddings": None}),
        write_checkpoint("kimi_vl", tmp_path / "coded", tiktoken=True),
    ]
    for model in models:
        assert run_python(WATCH, save_job(tmp_path, job), model) == [None, [], []]
