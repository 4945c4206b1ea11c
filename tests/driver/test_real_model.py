"""The whole job with real SmolVLM weights, through each engine and encoder mode."""

import io
import json
import re

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from skimage import data

from tests.support.jobs import read_output, run_command, save_job

pytestmark = [pytest.mark.ray, pytest.mark.weights, pytest.mark.long]

PHOTOS = {"cat": data.chelsea, "coffee": data.coffee, "rocket": data.rocket}
WORDS = {"cat": ("cat",), "coffee": ("coffee", "cup", "espresso"), "rocket": ("rocket", "launch", "tower")}
SCHEMA = {
    "properties": {"subject": {"enum": list(PHOTOS)}, "count": {"type": "integer", "minimum": 0, "maximum": 9}},
    "required": ["subject", "count"],
}


def saved(name, format):
    file = io.BytesIO()
    Image.fromarray(PHOTOS[name]()).save(file, format)
    return file.getvalue()


@pytest.mark.parametrize(
    ("settings", "engine", "mode"),
    [
        pytest.param({}, "vllm", "pool", marks=pytest.mark.vllm, id="auto"),
        pytest.param({"encoder": {"mode": "engine"}}, "vllm", "engine", marks=pytest.mark.vllm, id="stock-vllm"),
        pytest.param({"engine": {"backend": "transformers"}}, "transformers", "pool", id="transformers"),
    ],
)
def test_every_copy_gets_its_own_photos_answer(tmp_path, settings, engine, mode):
    (tmp_path / "in").mkdir()
    for shard, (format, names) in enumerate([("PNG", list(PHOTOS)), ("BMP", ["rocket", "cat"]), ("TIFF", ["coffee"])]):
        table = pa.table({"name": names, "image": [saved(name, format) for name in names]})
        pq.write_table(table, tmp_path / f"in/{shard}.parquet")
    job = {
        "input": {"uri": "in"},
        "output": {"uri": "out"},
        "model": {"name": "HuggingFaceTB/SmolVLM-256M-Instruct", "max_tiles": 1},
        "tasks": {
            "caption": {"prompt": "Describe this photo in one short sentence.", "max_tokens": 20},
            "cat": {"prompt": "Is there a cat in this photo?", "choices": ["Yes", "No"]},
            "scene": {"prompt": "What is in this photo, and how many? Answer in JSON.", "schema": SCHEMA},
        },
    }

    result = run_command("run", save_job(tmp_path, job | settings), "--json", cwd=tmp_path)

    assert result.returncode == 0, result.stderr + (tmp_path / "out/_run.log").read_text()[-5000:]
    summary = json.loads(result.stdout)
    assert (summary["engine"], summary["encoder_mode"], summary["rows_failed"]) == (engine, mode, 0)
    assert summary["media_encoded"] == summary["media_unique"] == 3
    assert summary["requests_generated"] == summary["requests_unique"] == 9
    for row in read_output(tmp_path / "out"):
        used = set(re.findall(r"[a-z]+", row["caption"].lower()))
        named = [name for name, words in WORDS.items() if used.intersection(words)]
        assert named == [row["name"]], row["caption"]
        assert row["cat"] == ("Yes" if row["name"] == "cat" else "No")
    labels = duckdb.read_parquet(str(tmp_path / "out/*.parquet"))
    assert str(labels.project("scene").types[0]) == "STRUCT(subject VARCHAR, count BIGINT)"
    assert labels.filter("scene.subject = 'cat' and scene.count < 10").project("name").fetchall() == [("cat",)] * 2
    assert labels.filter("cat_info.probabilities['Yes'] > 0.5").project("name").fetchall() == [("cat",)] * 2
