"""Tasks that cannot run are refused before any weights load, and those that can keep their types."""

import json
from typing import Literal

import pyarrow as pa
import pydantic
import pytest

from pipeline.cli import main
from pipeline.config.jobfile import load_job
from pipeline.errors import RowError
from pipeline.tasks.schema import check_answer, column_type, normalise_schema, typed_values
from tests.support.jobs import save_job, stand_in_job, write_shard


def holding(field):
    return {"schema": {"type": "object", "properties": {"a": field}}}


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ({"choices": []}, "two or more"),
        ({"choices": ["a", " "]}, "none of them empty"),
        ({"choices": ["a", "a"]}, "must all differ"),
        ({"choices": ["a", "b"], "schema": {"type": "string"}}, "both choices and schema"),
        ({"n": 2}, "temperature above 0"),
        ({"temperature": 2.5}, "from 0 to 2"),
        ({"n": 2, "temperature": 1, "choices": ["a", "b"]}, "n must be 1"),
        ({"confidence": True, "choices": ["a", "b"]}, "takes no confidence"),
        ({"embedding": True}, "takes no prompt"),
        ({"thinking": True}, "has no such switch"),
        ({"hidden_states": {"layers": [99]}}, "layers must be from"),
        ({"hidden_states": {"at": "marker"}}, "takes a marker"),
        ({"hidden_states": {"at": "marker", "marker": "many different words"}}, "must be one token"),
        ({"examples": [{"prompt": "?", "answer": "!", "media": "gone.png"}]}, "gone.png, which cannot be used"),
        ({"schema": {}}, "needs a type"),
        ({"schema": {"type": "object"}}, "without properties"),
        (holding({"type": "text"}), "at a needs a type"),
        (holding({"type": "array"}), "at a[] must be a schema"),
        (holding({"type": ["string", "integer"]}), "one type besides null"),
        (holding({"oneOf": [{"type": "string"}]}), "uses oneOf"),
        (holding({"prefixItems": [{"type": "string"}, {"type": "integer"}]}), "one type besides null"),
        ({"prompt": "{{ 1 // 0 }}"}, "fails on every row"),
        (holding({"$ref": "#"}), "is recursive"),
        (holding({"$ref": "https://example.com/a.json"}), "not in its own $defs"),
        (holding({"type": "string", "maxLength": "long"}), "not a valid JSON Schema"),
        (holding({"type": "string", "not": {"const": "a"}}), "cannot guide the model"),
        (holding({"type": "array", "items": {"type": "string"}, "uniqueItems": True}), "cannot guide the model"),
        ({"schema": {"type": "object", "properties": ["a"]}}, "is not supported"),
    ],
)
@pytest.mark.parametrize("command", ["run", "peek"])
def test_a_bad_task_is_exit_2(tmp_path, cheap_model, capsys, command, task, words):
    write_shard(tmp_path / "in/a.parquet", [1])
    job = stand_in_job(tmp_path, cheap_model, tasks={"label": {"prompt": "What is it?"} | task})
    assert main([command, str(save_job(tmp_path, job))]) == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


class Part(pydantic.BaseModel):
    name: str
    share: float | None = None


class Scene(pydantic.BaseModel):
    kind: Literal["photo", "drawing"]
    people: int = pydantic.Field(ge=0)
    parts: list[Part]
    tags: dict[str, bool]


@pytest.fixture
def scene():
    job = load_job({"input": {"uri": "in"}, "tasks": {"scene": {"schema": Scene}}})
    return normalise_schema(job.tasks["scene"].schema, "schema")


def test_a_pydantic_class_becomes_a_typed_column(scene):
    part = pa.struct([("name", pa.string()), ("share", pa.float64())])
    assert column_type(scene) == pa.struct(
        [
            ("kind", pa.string()),
            ("people", pa.int64()),
            ("parts", pa.list_(part)),
            ("tags", pa.map_(pa.string(), pa.bool_())),
        ]
    )
    text = json.dumps({"kind": "photo", "people": 2, "parts": [{"name": "sky"}], "tags": {"sunny": True}})
    check_answer(scene, text)
    assert typed_values(scene, [None, text]).to_pylist() == [
        None,
        {"kind": "photo", "people": 2, "parts": [{"name": "sky", "share": None}], "tags": [("sunny", True)]},
    ]


@pytest.mark.parametrize("change", [{"kind": "film"}, {"people": -1}, {"people": 2**70}, {"more": 1}, {"parts": [{}]}])
def test_an_answer_that_does_not_fit_is_an_error(scene, change):
    with pytest.raises(RowError, match="does not fit"):
        check_answer(scene, json.dumps({"kind": "photo", "people": 2, "parts": [], "tags": {}} | change))


def test_a_tuple_of_one_type_is_a_list():
    class Found(pydantic.BaseModel):
        box: tuple[int, int, int, int]

    schema = normalise_schema(Found.model_json_schema(), "schema")
    assert column_type(schema) == pa.struct([("box", pa.list_(pa.int64()))])
    check_answer(schema, '{"box": [1, 2, 3, 4]}')
    for box in ([1, 2, 3], [1, 2, 3, 4, 5], [1, 2, 3, "4"]):
        with pytest.raises(RowError, match="does not fit"):
            check_answer(schema, json.dumps({"box": box}))


def test_a_schema_reads_from_yaml_as_written(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text(
        "input: {uri: in}\ntasks:\n  a:\n    schema: {properties: {x: {enum: [yes, no]}, y: {type: [integer, null]}}}"
    )
    schema = normalise_schema(load_job(path).tasks["a"].schema, "schema")
    check_answer(schema, '{"x": "no", "y": null}')
    assert column_type(schema) == pa.struct([("x", pa.string()), ("y", pa.int64())])
