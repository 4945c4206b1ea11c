"""The reference says what the code does."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from docs.generator import generate
from tests.support.checkpoints import write_checkpoint
from tests.support.jobs import picture
from tests.support.local import run_locally


def test_the_page_is_current():
    assert generate.PAGE.read_text() == generate.render(), "Run: python docs/generator/generate.py"


def test_a_code_that_is_not_described_is_refused(tmp_path, monkeypatch):
    (tmp_path / "new.py").write_text('errors.RowError("brand_new" if odd else "bad_row", "It is odd.")')
    monkeypatch.setattr(generate.pipeline, "__file__", str(tmp_path / "__init__.py"))
    with pytest.raises(ValueError, match="brand_new"):
        generate.render()


@pytest.mark.slow
def test_the_columns_are_those_of_a_job_that_has_them_all(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.png").write_bytes(picture(0))
    ask = {"prompt": "What is it?", "max_tokens": 2}
    model = {"name": str(write_checkpoint("qwen3_5", tmp_path / "model"))}  # it can think
    tasks = {
        "a": ask | {"choices": ["Yes", "No"], "cascade": {"model": model | {"max_pixels": 65536}}},
        "b": ask | {"schema": {"type": "boolean"}, "thinking": True, "confidence": True},
        "c": ask | {"confidence": True, "retry": {"max_tokens": 3}},
    }
    job = {"input": {"uri": str(tmp_path / "in")}, "output": {"uri": str(tmp_path / "out")}, "tasks": tasks}
    run_locally(job | {"model": model, "media": {"measure": True}, "dedupe": {"near": "reuse"}})

    table = pq.read_table(tmp_path / "out").drop_columns("file_name")
    found = {field.name: field.type for field in table.schema if field.name.removesuffix("_info") not in tasks}
    for task in tasks:
        found |= {f"NAME_info.{field.name}": field.type for field in table[f"{task}_info"].type}
    described = {name: kind for name, (kind, _) in generate.DESCRIPTIONS["columns"].items() if name != "NAME"}
    assert {name: in_words(kind) for name, kind in found.items()} == described


def in_words(kind):
    if pa.types.is_map(kind):
        return f"map of {kind.key_type} to {kind.item_type}"
    if pa.types.is_list(kind):
        return f"list of {in_words(kind.value_type)}"
    return "struct" if pa.types.is_struct(kind) else str(kind)
