"""Qwen3-VL and Qwen2.5-VL ran as generic models before they had families. What such runs stored still holds."""

import pytest

from pipeline import models
from pipeline.errors import ConfigError
from tests.support.jobs import stand_in_job, write_shard
from tests.support.local import run_locally

pytestmark = pytest.mark.slow

TASKS = {
    "caption": {"prompt": "Describe it."},
    "long": {"prompt": "Go on.", "max_tokens": 100_000},  # cut to the room in the context, which is in the key
    "sampled": {"prompt": "Imagine.", "temperature": 1.0},
    "pet": {"prompt": "Which?", "choices": ["cat", "dog"]},
}


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen2_5_vl"])
def test_the_family_finds_the_generic_paths_answers(tiny, tmp_path, name):
    write_shard(tmp_path / "in/a.parquet", [0, 1])
    job = stand_in_job(tmp_path, tiny(name), tasks=TASKS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(models, "FAMILIES", {})
        first, stored = run_locally(job)
    assert (first.encoder_mode, first.requests_generated) == ("engine", 8)

    again, rows = run_locally(job)
    assert (again.requests_generated, rows) == (0, stored)

    write_shard(tmp_path / "in/b.parquet", [1, 2])
    later, rows = run_locally(job, {"encoder.mode": "pool"})
    assert (later.media_encoded, later.requests_generated) == (2, 4 + 1)  # the new picture, and the copy's sample
    assert rows[:2] == stored
    assert [rows[2][task] for task in ("caption", "long")] == [stored[1][task] for task in ("caption", "long")]

    with pytest.raises(ConfigError, match="max_pixels"):
        run_locally(job, {"model.max_pixels": 50_000})


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen2_5_vl"])
def test_a_job_that_sets_a_picture_size_takes_the_pool(tiny, tmp_path, name):
    write_shard(tmp_path / "in/a.parquet", [0])
    summary, _ = run_locally(stand_in_job(tmp_path, tiny(name)), {"model.max_pixels": 50_000})
    assert (summary.encoder_mode, summary.media_encoded) == ("pool", 1)
