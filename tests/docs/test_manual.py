"""The manual's job files load, its links lead somewhere, and its commands run, with a tiny model for the named one."""

import importlib.util
import json
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import duckdb
import pytest
import yaml

import pipeline
from pipeline.cli import main
from pipeline.config.jobfile import load_job
from pipeline.driver import flow
from pipeline.runners import dataflow
from tests.support.jobs import picture, save_job
from tests.support.local import LocalRunner

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# These need a cluster, a registry or an index. tests/ops runs their like.
ELSEWHERE = ("export", "ray", "docker", "kubectl", "pip")


def blocks(language):
    found = [(page, re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())) for page in PAGES]
    return [pytest.param(text, id=f"{page.stem}-{at}") for page, texts in found for at, text in enumerate(texts)]


@pytest.fixture
def folder(tmp_path, cheap_model, monkeypatch):
    """What the examples take for granted: photos, requests, job files and two finished outputs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(flow, "Runner", LocalRunner)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    Path("photos").mkdir()
    for number in range(3):
        Path(f"photos/{number}.png").write_bytes(picture(number % 2))
    body = {"messages": [{"role": "user", "content": "Hello?"}], "max_tokens": 2}
    Path("requests.jsonl").write_text(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}))
    shutil.copytree(ROOT / "conf", "conf")
    Path("conf/smolvlm.yaml").write_text(Path("conf/smolvlm.yaml").read_text().replace(MODEL, str(cheap_model)))
    job = yaml.safe_load(Path("conf/smolvlm.yaml").read_text()) | {"engine": {"backend": "transformers"}}
    save_job(tmp_path, job | {"input": {"uri": "photos"}, "output": {"uri": "out/captions"}})
    with dataflow.in_process():
        pipeline.run("job.yaml")
        yield tmp_path


@pytest.mark.parametrize("text", blocks("yaml"))
def test_a_job_file_loads(text):
    tree = yaml.safe_load(text)
    if "patches" in tree:  # a Kustomize overlay
        assert all((ROOT / "k8s" / resource).is_dir() for resource in tree["resources"])
    else:
        assert load_job({"input": {"uri": "in"}} | tree) != load_job({"input": {"uri": "in"}})


@pytest.mark.parametrize("text", blocks("sh"))
def test_commands_run(text, request, cheap_model):
    for line in text.replace("\\\n", " ").replace(MODEL, str(cheap_model)).splitlines():
        program, *words = shlex.split(line.partition(" | ")[0], comments=True)
        if program == "mmpipe":
            request.getfixturevalue("folder")
            in_bucket = ["--input", "s3://bucket/in", "--output", "s3://bucket/out"] * (words[0] == "k8s")
            assert main([*words, *in_bucket]) == 0, line
        elif program == "make":
            subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)
        elif program == "python":
            assert importlib.util.find_spec(words[1]), line
        else:
            assert program in ELSEWHERE
            assert all((ROOT / word).exists() for word in words if word.startswith(("jobs/", "conf/", "k8s/")))


@pytest.mark.ray
@pytest.mark.parametrize("text", blocks("python"))
def test_python_runs(text, folder, cheap_model, capsys):
    small = 'set={"engine.backend": "transformers", '
    exec(text.replace(MODEL, str(cheap_model)).replace("set={", small), {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("text", blocks("sql"))
def test_sql_runs(text, folder):
    shutil.copytree("out/captions", "labels")
    assert duckdb.sql(text).columns == ["source", "caption"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
