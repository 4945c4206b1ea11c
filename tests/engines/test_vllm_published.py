"""Popular models without a family of ours, shrunk, on stock vLLM under their published templates.

MMPIPE_PUBLISHED names the folder of their files, as in tests/models/test_published.py.
"""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from pipeline.checks.local_answers import answer_cases, make_prompts
from pipeline.engines.transformers.stock import StockModel
from tests.engines.support import assert_agree, assert_swaps_show, generate_all, spec_for, tiny_family, usual_cases
from tests.models.support import says

ROOT = os.environ.get("MMPIPE_PUBLISHED")
SPEC = spec_for("vllm", embedded=False)

pytestmark = [pytest.mark.vllm, pytest.mark.long, pytest.mark.skipif(not ROOT, reason="MMPIPE_PUBLISHED is not set")]


def with_earlier_turns(case):
    """Model cards give a turn as a string unless it holds media, and some of these templates print a list."""
    turns = [("system", "Be brief."), ("user", "Hello"), ("assistant", "yes")]
    forms = [says(*turn) for turn in turns], [{"role": role, "content": text} for role, text in turns]
    return [replace(case, messages=earlier + case.messages) for earlier in forms]


def read_images_causally(monkeypatch):
    """Gemma 3's image tokens attend to each other both ways, which vLLM's CPU attention leaves out."""
    inputs = StockModel.inputs

    def without_token_types(*arguments):
        found = inputs(*arguments)
        found["token_type_ids"].zero_()
        return found

    monkeypatch.setattr(StockModel, "inputs", without_token_types)


@pytest.mark.parametrize("name", ["gemma-3-4b-it", "gemma-4-E2B-it", "GLM-4.1V-9B-Thinking"])
def test_it_answers_as_in_transformers(host, tmp_path, monkeypatch, name):
    if name.startswith("gemma-3"):
        read_images_causally(monkeypatch)
    family, usual = tiny_family("shrunk", tmp_path, published=Path(ROOT, name)), usual_cases()
    assert family.name == "generic"
    cases, as_published = ([*usual, last] for last in with_earlier_turns(usual[0]))
    reference = answer_cases(family, spec_for("transformers", embedded=False), as_published)
    host.start(family, SPEC)
    ours = host.run(generate_all, make_prompts(family, SPEC, cases), cases)
    assert_agree(ours, reference, 0.02)
    assert_swaps_show(ours, reference, 0.02)
