"""Choices, schemas, samples and hidden states on real vLLM, beside the transformers engine."""

import numpy as np
import pytest

import pipeline
from tests.support.checkpoints import write_checkpoint
from tests.support.jobs import stand_in_job, write_shard
from tests.support.local import run_locally

pytestmark = [pytest.mark.ray, pytest.mark.vllm]

FIELDS = {"kind": {"enum": ["cat", "dog"]}, "legs": {"type": "integer", "minimum": 0, "maximum": 9}}
SCHEMA = {"prompt": "What?", "schema": {"properties": FIELDS, "required": list(FIELDS)}}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    write_shard(folder / "in/a.parquet", [1, 2, 3], title=["a", "a much longer title", "mid title"])
    return stand_in_job(folder, write_checkpoint("smolvlm", folder / "model", dtype="float32"), engine={})


@pytest.fixture(scope="module")
def session(job):
    with pipeline.Session(job, set={"engine.backend": "vllm"}) as session:
        yield session


def on_both(session, job, tasks):
    result = session.ask(tasks=tasks)
    assert (result.summary.engine, result.summary.rows_failed) == ("vllm", 0), result.to_arrow()["error"]
    return zip(result.to_arrow().to_pylist(), run_locally(job, {"tasks": tasks, "run.update": True})[1], strict=True)


def test_choices_and_examples_match(session, job):
    examples = [{"prompt": "A pet?", "answer": "a dog"}]
    task = {"prompt": "{{ title }}?", "system": "Be brief.", "examples": examples}
    for ours, theirs in on_both(session, job, {"kind": task | {"choices": ["a cat", "a dog", "an owl"]}}):
        shares = [np.log([share for _, share in row["kind_info"]["probabilities"]]) for row in (ours, theirs)]
        assert shares[0] == pytest.approx(shares[1], abs=0.01) and ours["kind"] == theirs["kind"]


def test_confidence_and_a_penalty_match_beside_choices(session, job):
    nested = {"properties": {"pets": {"items": SCHEMA["schema"], "minItems": 1, "maxItems": 2}}, "required": ["pets"]}
    tasks = {
        "text": {"prompt": "{{ title }}?", "max_tokens": 24, "repetition_penalty": 1.3, "confidence": True},
        "fields": {"prompt": "{{ title }}?", "schema": nested, "confidence": True},
        "kind": {"prompt": "{{ title }}?", "choices": ["a cat", "an owl"]},
    }

    def figures(row):
        values = [value for pet in row["fields_info"]["confidence"]["pets"] for value in pet.values()]
        return [row["text_info"]["mean_probability"], row["text_info"]["lowest_probability"], *values]

    for ours, theirs in on_both(session, job, tasks):
        assert (ours["text"], ours["fields"]) == (theirs["text"], theirs["fields"])
        assert figures(ours) == pytest.approx(figures(theirs), rel=0.01) and 0 < figures(ours)[2] < 1


def test_even_random_weights_keep_to_a_schema(session, job):
    rows = list(on_both(session, job, {"greedy": SCHEMA, "sampled": SCHEMA | {"temperature": 2, "n": 4}}))
    assert all(ours["greedy"] == theirs["greedy"] for ours, theirs in rows)
    values = [value for ours, _ in rows for value in ours["sampled"]]
    assert all(value["kind"] in ("cat", "dog") and 0 <= value["legs"] <= 9 for value in values)
    assert len(values) == 12 and len({value["legs"] for value in values}) > 1


@pytest.mark.long
def test_the_last_layers_hidden_states_match(session, job):
    marker = {"at": "marker", "marker": "<fake_token_around_image>"}
    taps = {"last": {}, "all": {"at": "all"}, "marked": marker}
    tasks = {name: {"prompt": "{{ title }}?", "hidden_states": tap} for name, tap in taps.items()}
    for ours, theirs in on_both(session, job, tasks):
        for name in taps:
            np.testing.assert_allclose(ours[name], theirs[name], atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("layers", [[0], [-1]], ids=["an inner layer", "beside generation"])
def test_other_hidden_states_are_refused_with_the_way_round(session, layers):
    tasks = {"states": {"prompt": "?", "hidden_states": {"layers": layers}}}
    with pytest.raises(pipeline.ConfigError, match="transformers"):
        session.ask(tasks=tasks | ({"text": {"prompt": "?"}} if layers == [-1] else {}))
