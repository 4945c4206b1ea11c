"""A system prompt, a shown example and each row's picture are computed once, and the answers stay the same."""

import numpy as np
import pytest

from benchmarks.photos import jpeg
from tests.gpu.support import CHOICES, MARKS, assert_rows_match, on_transformers, printed, ratings, small_job, start
from tests.support.jobs import read_output

pytestmark = MARKS

QUESTIONS = ["Is this a cat?", "Is this a dog?", "What is the photo of?", "Describe the image."]


def shared_job(folder, family):
    job = small_job(folder, family, 24)
    job["model"]["trust_remote_code"] = True
    (folder / "example.jpg").write_bytes(jpeg(100))
    example = {"prompt": "Is this a photo?", "answer": "yes", "media": [str(folder / "example.jpg")]}
    common = {"system": "This is the photo of a cat. " * 12, "examples": [example], "choices": CHOICES}
    job["tasks"] = {f"question{at}": common | {"prompt": prompt} for at, prompt in enumerate(QUESTIONS)}
    return job


def computed_share(folder, command, job):
    assert start(folder, command, job).wait() == 0
    counts = printed(folder)
    assert counts["rows_failed"] == 0
    print(command, counts["prompt_tokens_computed"], "of", counts["prompt_tokens"])
    return counts["prompt_tokens_computed"] / counts["prompt_tokens"]


def test_a_hybrid_model_is_primed(folder, private_ray):
    job = shared_job(folder, "qwen3_5")
    planned, computed = (computed_share(folder, command, job) for command in ("plan", "run"))
    assert computed < 0.2 and computed == pytest.approx(planned, rel=0.3)
    sides = read_output(folder / "out"), on_transformers(folder, job, job["tasks"])
    assert_rows_match(*(np.hstack([ratings(rows, task) for task in job["tasks"]]) for rows in sides))


@pytest.mark.parametrize("family", ["smolvlm", "llama4", "kimi_vl"])
def test_other_models_need_no_primer(folder, private_ray, family):
    assert computed_share(folder, "run", shared_job(folder, family)) < 0.3
