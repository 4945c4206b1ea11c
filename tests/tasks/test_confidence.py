"""Which tokens count towards an answer's confidence, and the columns that it lands in."""

import json
import math
from types import SimpleNamespace

import pytest

from pipeline.config.model import ModelConfig
from pipeline.models import open_family
from pipeline.records import Completion
from pipeline.tasks.confidence import ending_tokens, shaped_like, value_probabilities
from pipeline.tasks.enums import opening_tokens, own_openings
from pipeline.tasks.schema import column_type, normalise_schema
from tests.support.checkpoints import write_checkpoint
from tests.support.jobs import stand_in_job, write_shard
from tests.support.local import run_locally
from tests.tasks.scripted import BACKEND

ENDINGS = [",", "]", "}", "},", "}]", '"', '",', '"]']


def values_of(*steps, openings=()):
    """A step is a token that was certain, or the probabilities of some tokens, of which the first was written."""
    steps = [step if isinstance(step, dict) else {step: 1} for step in (*steps, "<end>")]
    family = SimpleNamespace(stop_token_ids=("<end>",), decode="".join)
    logprobs = [dict.fromkeys(ENDINGS, -math.inf) | {token: math.log(p) for token, p in step.items()} for step in steps]
    completion = Completion("", tuple(next(iter(step)) for step in steps), "stop", 0, tuple(logprobs))
    return value_probabilities(family, completion, {ending: ending for ending in ENDINGS}, iter(openings))


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (['{"', {"a": 0.1}, '":', {" true": 0.7}, "}"], [0.7]),
        (['{"a":', {" ": 0.9}, {"1": 0.8}, {"2": 0.5}, {"}": 0.5, "0": 0.5}], [0.9 * 0.8 * 0.5 * 0.5]),
        (['[{"a":', {" 1": 0.8}, {"},": 0.4, "}]": 0.5}, ' {"a":', {" null": 0.3}, "}]"], [0.8 * 0.9, 0.3]),
        (['["', {"cat": 0.6}, {'",': 0.5, '"]': 0.5}, ' "', {"dog": 0.4}, '"]'], [0.6, 0.4]),
        (['"', "red", {'"': 0.25, ",": 0.75}], [0.25]),
        (['["', {'a\\": 1': 0.5}, {'.",': 0.5}, ' "\N{REPLACEMENT CHARACTER}', {"é": 0.2}, '"]'], [0.25, 0.2]),
        ([{"4": 0.5}, {"<end>": 0.5}], [0.25]),
        ([{"[]": 0.5}], []),
    ],
    ids=["not its key", "a number's end", "objects go on", "a list goes on", "comma", "escapes", "bare", "empty"],
)
def test_a_value_has_the_probability_of_its_own_tokens(steps, expected):
    assert values_of(*steps) == pytest.approx(expected)


def test_an_enum_gets_every_first_token_that_can_lead_only_to_it():
    kind = {"anyOf": [{"enum": ["rocket", "rat"]}, {"const": "robe"}, {"type": "null"}]}
    fields = {"enum": {"items": kind}, "free": {"type": "string"}, "one": {"prefixItems": [{"enum": ["rocket", "a"]}]}}
    schema = normalise_schema({"properties": fields}, "schema")
    answer = json.dumps({"enum": ["rocket", None, "rat"], "free": "rocket", "one": ["rocket"]})
    own = own_openings(schema, answer, {text: text for text in ("r", "ro", "roc", "rock", "ra")})
    assert list(own) == [{"roc", "rock"}, set(), {"ra"}, set(), {"r", "ro", "roc", "rock"}]

    steps = [{' "': 0.5}, {"ro": 0.4, "r": 0.1, "roc": 0.1, "rock": 0.3}, {"cket": 0.5}, '"']
    assert values_of(*steps, openings=[{"roc", "rock"}]) == pytest.approx([0.5 * (0.4 * 0.5 + 0.1 + 0.3)])
    assert values_of('"', {"ro": 0.4, "r": 0.1}, 'cket"', openings=[{"r", "ro"}]) == pytest.approx([0.5])
    assert values_of({'"ro': 0.4}, 'cket"', openings=[{"r", "ro"}]) == pytest.approx([0.4])


def test_the_endings_and_openings_come_from_the_vocabulary(cheap_model):
    family = open_family(ModelConfig(str(cheap_model)))
    assert {",", "]", "}", '"'} <= set(ending_tokens(family).values())
    schema = normalise_schema({"properties": {"enum": {"enum": ["x", "y", None, "z"]}}}, "schema")
    assert list(opening_tokens(family, schema, 2).values()) == ["x", "y"]


def test_confidence_has_the_answers_shape():
    item = {"type": ["object", "null"], "properties": {"n": {"type": ["integer", "null"]}, "s": {"type": "string"}}}
    fields = {"items": {"items": item}, "flags": {"type": "object", "additionalProperties": {"type": "boolean"}}}
    kind = column_type(normalise_schema({"properties": fields}, "schema"))
    answer = {"items": [{"n": 12, "s": 'a": [1'}, None, {"n": None}], "flags": {"x: 1": True}}
    shaped, failed = shaped_like([json.dumps(answer), None], [[0.1, 0.2, 0.3, 0.4, 1e-9], None], kind).to_pylist()
    assert shaped == {"items": [{"n": 0.1, "s": 0.2}, None, {"n": 0.4, "s": None}], "flags": [("x: 1", 1e-9)]}
    assert failed is None


@pytest.mark.parametrize(
    ("family", "thought"), [("qwen3_5", "<think>I see cats.</think>"), ("kimi_vl", "◁think▷I see cats.◁/think▷")]
)
@pytest.mark.slow
def test_a_thought_does_not_count(tmp_path, family, thought):
    write_shard(tmp_path / "in/a.parquet", [1])
    engine = {"backend": BACKEND, "args": {"script": f"{thought}Two.", "doubted": thought}}
    tasks = {"a": {"prompt": "How many?", "confidence": True}}
    job = stand_in_job(tmp_path, write_checkpoint(family, tmp_path / "model"), engine=engine, tasks=tasks)
    _, [row] = run_locally(job, {"model.trust_remote_code": True})
    assert (row["a"], row["a_info"]["reasoning"], row["a_info"]["lowest_probability"]) == ("Two.", "I see cats.", 1)


@pytest.mark.slow
def test_answers_with_and_without_confidence_lie_side_by_side(tmp_path, cheap_model):
    write_shard(tmp_path / "in/a.parquet", [1, 2])
    sure = {"prompt": "How many?", "confidence": True}
    tasks = {"old": {"prompt": "How many?"}, "new": sure, "cut": sure | {"schema": {"type": "string"}, "max_tokens": 1}}
    engine = {"backend": BACKEND, "args": {"script": '"Two cats."', "doubted": '"'}}
    job = stand_in_job(tmp_path, cheap_model, engine=engine)
    run_locally(job | {"tasks": {"old": tasks["old"]}})
    summary, (row, _) = run_locally(job | {"tasks": tasks}, {"run.update": True})
    assert summary.requests_generated == 2 and "mean_probability" not in row["old_info"]
    tokens = row["new_info"]["completion_tokens"]
    assert (row["new_info"]["lowest_probability"], row["new_info"]["mean_probability"]) == (0.5, 1 - 0.5 / tokens)
    assert (row["cut_info"]["confidence"], row["cut_info"]["lowest_probability"]) == (None, None)


def test_an_engine_without_probabilities_says_so(tmp_path, cheap_model):
    write_shard(tmp_path / "in/a.parquet", [1])
    tasks = {"plain": {"prompt": "?"}, "a": {"prompt": "?", "confidence": True}}
    _, [row] = run_locally(stand_in_job(tmp_path, cheap_model, tasks=tasks))
    assert row["a"] is None and "gives no probabilities" in row["error"]["message"]
