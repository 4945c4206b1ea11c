"""What a release stored must open in every later one. Each folder here is a job's files, and never changes."""

import itertools
import json
import os
import shutil
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline.io import storage
from pipeline.records import Shard
from pipeline.report import write_report
from pipeline.report.status import read_status
from pipeline.state import answers
from pipeline.state.folder import FORMAT_VERSION
from pipeline.state.manifest import Indexed, Published
from pipeline.state.runs import RunRecord
from tests.support.jobs import read_output, write_shard
from tests.support.local import run_locally

WRITTEN = 1_700_000_000  # the inputs' time, which git does not keep


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path, monkeypatch):
    """The published rows, with the sample's copy as the working directory."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(f"v{request.param}"), tmp_path / "job"))
    shutil.copytree(Path(__file__).with_name("v1") / "model", "model", dirs_exist_ok=True)  # every sample's
    for path in Path("in").iterdir():
        os.utime(path, (WRITTEN, WRITTEN))
    assert json.loads(Path("out/_state/format.json").read_text()) == {"version": request.param}
    return read_output("out")


def test_it_opens_and_a_rerun_has_nothing_to_do(stored):
    status = read_status("out", 0, "so-far")
    assert (status.state, status.rows_answered, status.errors) == ("finished", 4, {"undecodable": 1})
    assert pq.read_table("so-far").equals(pq.read_table("out"))
    assert stored[0]["row_id"] in Path(write_report("out")).read_text()
    assert pipeline.run("job.yaml").seconds["start"] == 0
    assert read_output("out") == stored


@pytest.mark.parametrize("lost", ["*.parquet", "_state/[im]*"], ids=["its files", "its index"])
def test_its_answers_rebuild_the_output(stored, lost):
    for path in list(Path("out").glob(lost)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    summary, rows = run_locally("job.yaml")
    assert (summary.requests_generated, rows) == (0, stored)


def test_a_new_night_pays_only_for_its_new_picture(stored):
    write_shard(Path("in/c.parquet"), [1, 9], title=["one", "nine"])
    summary, rows = run_locally("job.yaml")
    assert rows[5]["caption"] == stored[0]["caption"]
    later = 2 if "day" in rows[5] else 0  # from version 3: a task that reads an answer, and a cascade's small model
    assert summary.requests_generated == 7 + later + 2  # its tasks, and the copy's own two samples


def test_no_record_has_gained_a_field_without_a_new_version():
    """An earlier release would stumble over it, where it should ask for an upgrade."""
    state = Path(__file__).with_name(f"v{FORMAT_VERSION}") / "out/_state"
    row = pq.read_table(state / "manifest-changes.pq").to_pylist()[0]
    run = next(state.glob("runs/*.json")).read_text()
    for kind, text in {
        Shard: row["shard"],
        Indexed: row["indexed"],
        Published: row["published"],
        RunRecord: run,
    }.items():
        assert {field.name for field in fields(kind)} == json.loads(text).keys()


class Killed(BaseException):
    pass


def after_each_kill(monkeypatch, run):
    """Kills a run on a fresh copy at its first change to a file, then at its second, until one gets through."""

    def dying(change, calls, last):
        def call(*arguments):
            if next(calls) >= last:
                raise Killed
            return change(*arguments)

        return call

    shutil.copytree("out", "released")
    for last in itertools.count():
        shutil.rmtree("out")
        shutil.copytree("released", "out")
        with monkeypatch.context() as patch, suppress(Killed):
            calls = itertools.count()
            for name in ("write_bytes", "create_bytes", "remove"):
                patch.setattr(storage, name, dying(getattr(storage, name), calls, last))
            run("job.yaml")
            break
        yield
    assert last > 5 and json.loads(Path("out/_state/format.json").read_text()) == {"version": FORMAT_VERSION}


@pytest.mark.slow
@pytest.mark.parametrize("stored", range(1, FORMAT_VERSION), indirect=True)
def test_a_kill_at_any_write_of_the_migration_loses_nothing(stored, monkeypatch):
    def kept():
        files = [*Path("out").glob("*.parquet"), *Path("out/_state").glob("[ai]*/*")]
        return {path: path.stat().st_mtime_ns for path in files}

    before = kept()
    for _ in after_each_kill(monkeypatch, pipeline.run):
        assert read_status("out", 0).rows_answered == 4
        assert pipeline.run("job.yaml").seconds["start"] == 0
        assert kept() == before and Path("out/_SUCCESS").exists()


@pytest.mark.long
@pytest.mark.parametrize("stored", [1, 2], indirect=True)
def test_a_kill_while_old_answers_get_their_keys_in_the_footer_loses_none(stored, monkeypatch):
    monkeypatch.setattr(answers, "_MAX_UNTAGGED", 0)
    [old] = Path("out/_state/answers").iterdir()
    next(Path("out").glob("*.parquet")).unlink()  # so that the run has work
    for _ in after_each_kill(monkeypatch, run_locally):
        summary, rows = run_locally("job.yaml")
        assert (summary.requests_generated, rows) == (0, stored) and not old.exists()
