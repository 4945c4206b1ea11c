"""Settings that only a GPU has, beside the transformers engine in float32."""

import numpy as np
import pytest

from tests.gpu.support import KIND, MARKS, ON_CPU, assert_rows_match, on_transformers, ratings, small_job, start
from tests.support.jobs import read_output

pytestmark = [*MARKS, pytest.mark.skipif(ON_CPU, reason="The CPU build has neither.")]


def both_sides(folder, job):
    assert start(folder, "run", job).wait() == 0
    return read_output(folder / "out"), on_transformers(folder, job, job["tasks"])


def test_fp8_is_far_nearer_to_a_rows_own_answer_than_to_its_neighbours(folder, private_ray):
    job = small_job(folder, "qwen3_5", 24) | {"tasks": KIND}
    job["engine"]["fp8"] = True
    ours, reference = (ratings(rows, "kind") for rows in both_sides(folder, job))
    own, other = (np.abs(ours - rows).mean() for rows in (reference, np.roll(reference, 1, axis=0)))
    print(f"own: {own:.3f}; a neighbour's: {other:.3f}")
    assert own < other / 2


def test_speculative_decoding_keeps_the_answers(folder, private_ray):
    job = small_job(folder, "qwen3_5", 24)
    job["tasks"] = KIND | {"caption": {"prompt": "Describe the photo.", "max_tokens": 4}}
    job["engine"]["args"]["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 1}
    ours, reference = both_sides(folder, job)
    assert_rows_match(ratings(ours, "kind"), ratings(reference, "kind"))
    same = [row["caption"] == other["caption"] for row, other in zip(ours, reference, strict=True)]
    assert np.mean(same) > 0.6, same  # rounding turns a few at a near tie
    assert len({row["caption"] for row in ours}) > 6
