"""The command's paths that never reach Ray."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.cli import main
from pipeline.config.jobfile import load_job
from tests.support.jobs import pixels, save_job, stand_in_job, write_shard
from tests.support.local import run_locally


@pytest.fixture
def job_file(tmp_path, cheap_model):
    write_shard(tmp_path / "in/a.parquet", [1, 2, 1], title=["{{ 7*7 }}", None, "<b>"], **{"file name": list("xyz")})
    return save_job(tmp_path, stand_in_job(tmp_path, cheap_model))


def peeked(capsys, *arguments):
    assert main(["peek", "--json", *map(str, arguments)]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_peek_shows_rows_as_the_model_gets_them(tmp_path, job_file, capsys):
    prompt = "{{ title }}|{{ title | default('none') }}|{{ row['file name'] }}"
    rows = peeked(capsys, job_file, "--prompt", prompt, "--save-images", tmp_path / "images")
    assert [row["prompts"] for row in rows] == [
        {"generated_text": text} for text in ("{{ 7*7 }}|{{ 7*7 }}|x", "|none|y", "<b>|<b>|z")
    ]
    assert rows[0]["media"] == rows[2]["media"] != rows[1]["media"]
    [media] = rows[1]["media"]
    assert (media["height"], media["width"]) == pixels(2).shape[:2]
    assert np.array_equal(Image.open(tmp_path / f"images/{media['key']}.png"), pixels(2))
    assert rows == pipeline.peek(job_file, prompt=prompt)
    assert [len(peeked(capsys, job_file, *flags)) for flags in (("--rows", 1), ("--rows", 0, "--limit", 2))] == [1, 2]


def test_a_template_cannot_leave_its_sandbox(job_file, capsys):
    [row] = peeked(capsys, job_file, "--rows", 1, "--prompt", "{{ title.__class__.__mro__ }}")
    assert row["error"]["code"] == "bad_prompt"


def test_light_commands_import_nothing_heavy(job_file):
    script = (
        "import sys; from pipeline.cli import main; main(['peek', sys.argv[1]]);"
        "print(sorted({'ray', 'torch', 'vllm', 'transformers'} & set(sys.modules)))"
    )
    lines = subprocess.check_output([sys.executable, "-c", script, job_file], text=True).splitlines()
    assert lines[0].startswith("a.parquet row 0") and lines[-1] == "[]"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--set", "engine.replica=2"], "engine.replicas"),
        (["--input", "{tmp}/nothing/*.parquet"], "nothing"),
        (["--output", "{tmp}/job.yaml/out"], "cannot be written"),
        (["--output", "{tmp}"], "already holds"),
        (["--model", "{tmp}/in"], "config.json"),
        (["--prompt", "{{{{ broken"], "not a valid Jinja template"),
        (["--set", "tasks.caption.choices=[a, a]"], "must all differ"),
        (["--set", "tasks.error.prompt=x"], "rename the task"),
    ],
)
def test_bad_configuration_is_one_line_and_exit_2(tmp_path, job_file, capsys, flags, words):
    assert main(["run", str(job_file), *(flag.format(tmp=tmp_path) for flag in flags)]) == 2
    printed = capsys.readouterr()
    assert not printed.out and printed.err.count("\n") == 1 and words in printed.err
    assert not (tmp_path / "out").exists()


def test_state_from_a_newer_release_is_refused(tmp_path, job_file, capsys):
    (tmp_path / "out/_state").mkdir(parents=True)
    (tmp_path / "out/_state/format.json").write_text('{"version": 99}')
    for command in (["run", str(job_file)], ["status", str(tmp_path / "out")]):
        assert main(command) == 2
        assert "upgrade mmpipe" in capsys.readouterr().err


def test_the_shipped_job_files_load(request):
    files = list((request.config.rootpath / "conf").glob("*.yaml"))
    assert files and all(load_job(file).model for file in files)


def test_text_that_the_terminal_cannot_encode_is_escaped(job_file):
    command = [sys.executable, "-m", "pipeline", "peek", job_file, "--prompt", "{{ '\\u00e9' }}"]
    assert b"\\xe9" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_escape_codes_in_names_never_reach_the_terminal(tmp_path, capsys):
    name = "a\x1b]0;title\x07\x9b2J"
    (tmp_path / "in").mkdir()
    (tmp_path / f"in/{name}.png").write_bytes(b"broken")
    run_locally({"input": {"uri": str(tmp_path / "in")}, "output": {"uri": str(tmp_path / "out")}})
    capsys.readouterr()
    for command in (["peek", "--input", "in"], ["status", "out"], ["status", name]):
        main([*command[:-1], str(tmp_path / command[-1])])
        printed = "".join(capsys.readouterr())
        assert r"a\x1b]0;title\x07\x9b2J" in printed and printed.replace("\n", "").isprintable()
