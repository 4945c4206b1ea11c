"""A job whose requests depend on answers, when a cap stops it or some of its state is lost."""

import shutil

import pytest

from pipeline.state.manifest import open_output
from tests.driver.test_steps import KIND, TOTAL, assert_three_levels, job, other_model  # noqa: F401
from tests.support.jobs import read_output, write_shard
from tests.support.local import run_locally

pytestmark = pytest.mark.slow
# ruff: noqa: F811


def test_lost_tables_of_later_requests_are_made_again_from_the_answers(job, tmp_path):
    _, rows = run_locally(job)
    state, manifest = open_output(job["output"]["uri"])
    for entry in manifest.entries.values():
        (tmp_path / state.index_file(entry.indexed.followed_id)).unlink()
    summary, again = run_locally(job)
    assert (summary.requests_generated, summary.rows_new, again) == (0, 0, rows)


@pytest.mark.long
@pytest.mark.parametrize("cascade", [False, True])
def test_capped_runs_get_through_every_level_and_ask_nothing_twice(job, tmp_path, other_model, cascade):
    if cascade:
        job["tasks"]["kind"] = KIND | {"cascade": {"model": other_model, "agreement": 0.7, "sample": 10}}
    for _ in range(20):
        summary = run_locally(job, {"run.max_requests": 8})[0]
        assert not summary.failure
        if not summary.stopped:
            break
    assert 0 < summary.requests_generated < summary.requests - 8
    assert_three_levels(read_output(tmp_path / "out"))
    assert len((tmp_path / "seen").read_text().splitlines()) == summary.requests


@pytest.mark.long
def test_a_lost_threshold_changes_no_published_row(job, tmp_path, other_model):
    job["tasks"] = {"kind": KIND | {"cascade": {"model": other_model, "agreement": 0.7, "sample": 10}}, "total": TOTAL}
    _, rows = run_locally(job)
    shutil.rmtree(tmp_path / "out/_state/cascades")
    write_shard(tmp_path / "in/4.parquet", [20], hint=["pick Letter"])
    summary, again = run_locally(job)
    assert again[:20] == rows and (summary.rows_new, summary.requests_generated) == (1, 2)
