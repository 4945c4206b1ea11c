"""Programs and outputs made with a release keep working. Each text file here was recorded once, and never changes."""

from dataclasses import field, make_dataclass, replace
from pathlib import Path

import pytest

import pipeline
from pipeline.config.jobfile import load_job
from pipeline.planning.resolved import scan_settings
from pipeline.stages import index, scan
from tests.released.surface import PARTS, copy_stored_job, facts
from tests.support.jobs import read_output
from tests.support.local import run_locally


@pytest.mark.parametrize("part", PARTS)
def test_all_that_was_released_still_holds(part):
    lines = (line for path in Path(__file__).parent.glob("*.txt") for line in path.read_text().splitlines())
    released = {line for line in lines if line.startswith(f"{part}: ")}
    assert released
    lost = sorted(released - facts(part))
    assert not lost, "These no longer hold:\n" + "\n".join(lost)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_stored_job(tmp_path / "job"))
    return read_output("out")


def test_the_functions_take_their_released_overrides(stored):
    places = {"input": Path("in"), "output": "out", "model": "./model", "set": {"run.retry_failed": False}}
    for function in (pipeline.run, pipeline.plan):
        assert function("job.yaml", prompt=None, limit=None, **places).rows == len(stored)
    assert [row["prompts"] for row in pipeline.peek(prompt="Why?", limit=1, **places)] == [{"generated_text": "Why?"}]


@pytest.fixture
def scanned(monkeypatch):
    """The names of the shards that are read for an index."""
    names = []

    def scan_shard(shard, *arguments, **options):
        names.append(shard.name)
        return scan.scan_shard(shard, *arguments, **options)

    monkeypatch.setattr(index, "scan_shard", scan_shard)
    return names


@pytest.mark.parametrize(
    ("lost", "scans"),
    [(None, []), ("*.parquet", []), ("_state/index/*", ["a.parquet", "b.parquet"])],
    ids=["whole", "without its files", "without its index, which must be made again"],
)
def test_a_rerun_on_a_released_output_pays_for_nothing_that_it_holds(stored, scanned, lost, scans):
    for path in [*Path("out").glob(lost), Path("out/_state/manifest.pq")] if lost else ():
        path.unlink()
    summary, rows = run_locally("job.yaml")
    assert (sorted(scanned), summary.media_encoded, summary.requests_generated) == (scans, 0, 0)
    assert rows == stored


@pytest.mark.parametrize("section", ["input", "media", "dedupe", "output"])
def test_a_new_setting_at_its_default_names_the_same_index(stored, section):
    job = load_job("job.yaml", {})
    now = getattr(job, section)
    later = make_dataclass("Later", [("added", int, field(default=7))], bases=(type(now),), frozen=True)
    assert scan_settings(replace(job, **{section: later(**vars(now))})) == scan_settings(job)
    assert scan_settings(load_job("job.yaml", {"input.seed": 7})) != scan_settings(job)
