"""A notebook's session: each kind of task beside the transformers engine."""

import numpy as np

import pipeline
from tests.gpu.support import CHOICES, LIMIT, MARKS, actors, assert_rows_match, on_transformers, ratings, small_job
from tests.support.checkpoints import write_adapter

pytestmark = MARKS

ROWS = 6
FIELDS = {"kind": {"enum": ["cat", "dog"]}, "legs": {"type": "integer", "minimum": 0, "maximum": 9}}
SCHEMA = {"prompt": "What?", "schema": {"properties": FIELDS, "required": list(FIELDS)}, "temperature": 2, "n": 4}


def answered(session, tasks):
    result = session.ask(tasks=tasks)
    rows = result.to_arrow().to_pylist()
    assert (result.summary.engine, len(rows)) == ("vllm", ROWS)
    assert not any(row["error"] for row in rows), [row["error"] for row in rows]
    return result.summary, rows


def test_one_engine_serves_choices_an_adapter_and_a_schema_over_several_calls(folder, private_ray):
    job = small_job(folder, "qwen3_5", ROWS)
    plain = {"prompt": "What is this?", "choices": CHOICES}
    choices = {"plain": plain, "tuned": plain | {"lora": str(write_adapter(folder / "model", folder / "adapter"))}}
    with pipeline.Session(job) as session:
        first, rows = answered(session, choices)
        engine = actors("EngineActor")
        second, typed = answered(session, choices | {"typed": SCHEMA})
        assert engine and engine == actors("EngineActor")

        assert (first.engine_loads, second.engine_loads) == (1, 0)
        assert (first.media_encoded, first.requests_generated) == (ROWS, 2 * ROWS)
        assert (second.media_encoded, second.requests_generated) == (0, 4 * ROWS)
        values = [value for row in typed for value in row["typed"]]
        assert all(value["kind"] in ("cat", "dog") and 0 <= value["legs"] <= 9 for value in values), values
        assert len({value["legs"] for value in values}) > 1

        reference = on_transformers(folder, job, choices)
        for task in choices:
            assert_rows_match(ratings(rows, task), ratings(reference, task))
        assert np.abs(ratings(rows, "tuned") - ratings(reference, "plain")).max(1).min() > LIMIT


def test_hidden_states(folder, private_ray):
    job = small_job(folder, "smolvlm", ROWS)
    tasks = {"states": {"prompt": "What is this?", "hidden_states": {}}}
    with pipeline.Session(job) as session:
        _, rows = answered(session, tasks)
        ours, reference = (
            np.array([row["states"] for row in side]) for side in (rows, on_transformers(folder, job, tasks))
        )
        assert_rows_match(ours, reference)
