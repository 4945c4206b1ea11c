"""Which prefixes are primed, seen from the engine."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from pipeline.config.jobfile import load_job
from pipeline.driver import flow
from pipeline.records import SLOT
from pipeline.runners import dataflow
from tests.support.checkpoints import write_checkpoint
from tests.support.jobs import picture, stand_in_job, write_shard
from tests.support.local import LocalRunner, run_locally
from tests.support.stand_in import StandIn

LONG = "This is the photo of a cat. " * 20
QUESTIONS = {name: {"prompt": f"Is this a {name}?"} for name in ("cat", "dog", "photo")}


class Primed(StandIn):
    """It has a prefix cache that only primers fill."""

    wants_primers, computed_tokens = True, 0

    async def start(self):
        await super().start()
        self.cached = [[]]

    def spelled(self, prompt):
        keys = iter(media.key for media in prompt.media)
        sizes = iter(len(self.family.layout(media.info).token_ids) for media in prompt.media)
        return [
            part for token in prompt.token_ids for part in ([next(keys)] * next(sizes) if token == SLOT else [token])
        ]

    def compute(self, prompt):
        tokens = self.spelled(prompt)
        self.computed_tokens += len(tokens) - max(len(old) for old in self.cached if tokens[: len(old)] == old)
        return tokens

    async def prime(self, prefix, again=False):
        tokens = self.compute(prefix)
        self.cached.append(tokens[: (len(tokens) - 1) // 4 * 4])
        with Path(self.args["primers"]).open("a") as file:
            print(json.dumps([len(prefix.media), again]), file=file)

    async def generate(self, prompt, sampling):
        return replace(await super().generate(prompt, sampling), prompt_tokens=len(self.compute(prompt)))

    async def score(self, prompt, candidates):
        self.compute(prompt)
        return await super().score(prompt, candidates)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint("qwen3_5", tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def job(tmp_path, model):
    write_shard(tmp_path / "in/a.parquet", [1, 2, 3, 4])
    job = stand_in_job(tmp_path, model)
    job["model"] |= {"min_pixels": 160 * 32 * 32, "dtype": "float32"}
    job["engine"] = {"backend": f"{__name__}:Primed", "args": {"primers": str(tmp_path / "primers"), "capacity": 64}}
    return job


def primers(job):
    file = Path(job["engine"]["args"]["primers"])
    return sorted(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def primed(job):
    """The number of pictures in each primer, and the share of the prompt tokens that was computed."""
    summary, rows = run_locally(job)
    assert not any(row["error"] for row in rows)
    return [pictures for pictures, _ in primers(job)], summary.prompt_tokens_computed / summary.prompt_tokens


def test_a_lone_question_gets_no_primer(job):
    assert primed(job) == ([], 1)


def test_a_picture_is_computed_once_for_its_questions(job):
    pictures, share = primed(job | {"tasks": QUESTIONS})
    assert pictures == [1] * 4 and share < 0.5


def test_a_long_system_prompt_is_primed_even_when_each_parcel_holds_one_row(job):
    pictures, share = primed(job | {"tasks": {"caption": {"prompt": "Describe it.", "system": LONG}}})
    assert pictures == [0] * 3 and share < 0.85  # the first row has no neighbour yet


def test_examples_and_then_each_picture_are_primed(job, tmp_path):
    (tmp_path / "example.png").write_bytes(picture(9))
    examples = [{"prompt": "What?", "answer": "A cat.", "media": [str(tmp_path / "example.png")]}]
    pictures, share = primed(job | {"tasks": {name: task | {"examples": examples} for name, task in QUESTIONS.items()}})
    assert pictures == [1] * 3 + [2] * 4 and share < 0.35
    assert [again for _, again in primers(job)] == [False, True, True] + [False] * 4


def test_questions_under_different_system_prompts_share_no_picture(job):
    tasks = {name: task | {"system": name} for name, task in QUESTIONS.items()}
    assert primed(job | {"tasks": tasks}) == ([], 1)


def test_choices_of_several_tokens_compute_their_prompt_once(job):
    pictures, share = primed(job | {"tasks": {"kind": {"prompt": "What?", "choices": ["the cat", "a dog"]}}})
    assert pictures == [1] * 4 and share < 1.4  # of three calls each


@pytest.mark.parametrize(("tasks", "low", "high"), [(QUESTIONS, 0.35, 0.5), ({"one": {"prompt": "What?"}}, 1, 1)])
def test_the_plan_estimates_what_vllm_will_compute(job, monkeypatch, tasks, low, high):
    monkeypatch.setattr(flow, "Runner", LocalRunner)
    with dataflow.in_process():
        plan = flow.plan(load_job(job | {"tasks": tasks, "engine": {"backend": "vllm"}}))
    assert low <= plan.prompt_tokens_computed / plan.prompt_tokens <= high
