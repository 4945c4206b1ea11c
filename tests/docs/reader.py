"""Follows a page of the manual from top to bottom, with a tiny model for the named one and a folder for the bucket."""

import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import duckdb
import pyarrow.parquet as pq
import pytest
import yaml

from pipeline.cli import main
from pipeline.config.jobfile import load_job
from pipeline.planning.placement import Cluster, place
from tests.support.local import run_locally

ROOT = Path(__file__).parents[2]
MODELS = re.compile(r"HuggingFaceTB/SmolVLM(?:-256M|2-256M-Video)-Instruct|Qwen/Qwen3\.5-0\.8B")
LARGER = "HuggingFaceTB/SmolVLM-500M-Instruct"
BUCKET = "s3://my-bucket/"
# A block, with the file's name if the sentence before it ends in one; or a table of output rows.
EXAMPLE = re.compile(
    r"(?ms)(?:`(?P<file>\w+\.\w+)`:\n\n)?^```(?P<language>\w+)\n(?P<text>.*?)^```|^(?P<table>\| source \|.*?)\n\n"
)


class Reader:
    """What the examples gave is left in its lists, for the checks that are particular to a page."""

    def __init__(self, model, capsys):
        """With no `model`, the ones that a page names are downloaded."""
        self._model, self._capsys = model and str(model), capsys
        self._files = {f"conf/{path.name}": path.read_text() for path in (ROOT / "conf").glob("*.yaml")}
        self._printed = ""
        self.outputs, self.placements, self.queries, self.manifests = [], [], [], []

    def follow(self, page):
        for example in EXAMPLE.finditer(page.read_text()):
            if example["table"]:
                self._table(example["table"])
            elif example["file"]:
                self._files[example["file"]] = example["text"]
            else:
                getattr(self, f"_{example['language']}")(example["text"])

    def _local(self, text):
        if self._model:
            text = MODELS.sub(self._model, text).replace(LARGER, f"{self._model}, dtype: bfloat16")
        return text.replace(BUCKET, "")

    def _write_files(self, change=str):
        Path("conf").mkdir(exist_ok=True)
        for name, text in self._files.items():
            Path(name).write_text(change(text))

    def _sh(self, text):
        self._printed = ""
        for line in text.replace("\\\n", " ").splitlines():
            program, *words = shlex.split(line.partition(" | ")[0], comments=True)
            if program == "mmpipe":
                self._mmpipe(words)
            elif program == "ray":
                self._ray_job(words)
            elif program in ("cp", "echo", "python"):
                subprocess.run(re.sub("^python", sys.executable, line), shell=True, check=True)
            elif program == "make":
                assert re.search(rf"(?m)^{words[0]}:", (ROOT / "Makefile").read_text()), line
            elif program == "pip":
                extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
                assert set(re.findall(r"\w+", words[-1])) <= extras.keys(), line
            elif words[0] == "build":
                assert (ROOT / words[words.index("-f") + 1]).is_file(), line
            elif (program, words[0]) not in {
                ("docker", "push"),
                ("kubectl", "create"),
                ("source", ".venv/bin/activate"),
            }:
                pytest.fail(f"Nothing checks this line: {line}")

    def _mmpipe(self, words):
        if words[0] == "k8s":  # which reads no input and no model
            self._write_files()
        else:
            self._write_files(self._local)
            words = [*map(self._local, words), *["--set", "engine.backend=transformers"] * (words[0] == "compare")]
        self._finished(words[0], main(words))

    def _ray_job(self, words):
        """Its entrypoint alone. tests/ops submits one."""
        assert (ROOT / words[words.index("--runtime-env") + 1]).is_file()
        _, script, *arguments = words[words.index("--") + 1 :]
        self._write_files(self._local)
        with mock.patch.object(sys, "argv", [script, *arguments]), pytest.raises(SystemExit) as exit:
            runpy.run_path(str(ROOT / script), run_name="__main__")
        self._finished("run", exit.value.code)

    def _finished(self, command, status):
        printed, complaints = self._capsys.readouterr()
        assert status == 0, complaints
        self._printed += printed
        if command == "run":
            rows = pq.read_table(re.search("(?m)^Output +(.*)", printed)[1]).to_pylist()
            self.outputs.append(sorted(rows, key=lambda row: row["row_id"]))
        elif command == "k8s":
            self.manifests += yaml.safe_load_all(printed)

    def _python(self, text):
        self._write_files(self._local)
        exec(self._local(text).replace("set={", 'set={"engine.backend": "transformers", '), {})
        self._printed = self._capsys.readouterr().out

    def _text(self, text):
        """Lines that the last example printed, in their order."""
        printed = iter(self._printed.splitlines())
        for line in text.splitlines():
            assert line == "..." or line in printed, f"{line!r} is not in:\n{self._printed}"

    def _yaml(self, text):
        """A part of a job. One about hardware is placed on a node of eight GPUs, and any other is run."""
        part = yaml.safe_load(text)
        if "patches" in part:  # a Kustomize overlay, which tests/ops builds
            return
        job = {"input": {"uri": "photos"}, "output": {"uri": "part"}, "model": {"name": self._model}}
        job |= {"tasks": {"caption": {"prompt": "Describe it.", "max_tokens": 2}}} | part
        if part.keys() & {"model", "engine"}:
            self.placements.append(place(load_job(job), Cluster(64, 8, 8, False, "gpu"), has_tower=True))
        else:
            self.outputs.append(run_locally(job)[1])
            self._capsys.readouterr()

    def _sql(self, text):
        self.queries.append(duckdb.sql(text).fetchall())

    def _table(self, text):
        """The answers are a real model's, so only the columns, the rows' names and the errors can be compared."""
        header, _, *lines = ([cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines())
        rows = {row["source"]: row for row in self.outputs[-1]}
        for shown in (dict(zip(header, line, strict=True)) for line in lines):
            row = rows[shown["source"]]
            assert {name: row[name] is None for name in header} == {
                name: cell == "null" for name, cell in shown.items()
            }
