"""The recaption job as it ships, and a measured prompt, with SmolVLM-256M on the transformers engine."""

import json
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
import yaml
from PIL import Image, ImageFilter
from skimage import data

import pipeline
from pipeline.report.training import export_webdataset
from tests.driver.test_real_model import PHOTOS, WORDS, saved
from tests.support.local import run_locally

pytestmark = pytest.mark.weights

RECAPTION = yaml.safe_load((Path(__file__).parents[2] / "conf/recaption.yaml").read_text())
ON_A_CPU = {"engine.backend": "transformers", "model.dtype": "float32"}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_only_the_good_picture_is_captioned_and_exported():
    cat = Image.fromarray(data.chelsea())
    bad = {"small": cat.reduce(6), "blurred": cat.filter(ImageFilter.GaussianBlur(4)), "blank": cat.point(lambda _: 9)}
    Path("shards").mkdir()
    with webdataset.TarWriter("shards/000.tar") as tar:
        for key, image in (bad | {"cat": cat}).items():
            tar.write({"__key__": key, "jpg": image, "txt": "IMG_0042"})
    summary, rows = run_locally(RECAPTION, ON_A_CPU)
    assert (len(rows), summary.rows_failed, summary.media_encoded, summary.requests_generated) == (4, 0, 1, 1)
    export_webdataset(summary.output, "clean", "recaption is not none")
    with tarfile.open("clean/mmpipe-000000.tar") as tar:
        members = {member.name: tar.extractfile(member).read() for member in tar}
    assert sorted(members) == ["cat.answers.json", "cat.jpg", "cat.recaption.txt", "cat.txt"]
    assert any(word in members["cat.recaption.txt"].decode().lower() for word in WORDS["cat"])


@pytest.mark.long
def test_choices_of_several_tokens_and_confidence_are_evaluated():
    phrases = {"cat": "A tabby cat", "coffee": "A cup of coffee", "rocket": "A rocket on its launch pad"}
    table = {"name": list(PHOTOS), "image": [saved(name, "PNG") for name in PHOTOS]}
    pq.write_table(pa.table(table | {"phrase": [phrases[name].lower() for name in PHOTOS]}), "known.parquet")
    schema = {"properties": {"subject": {"enum": list(PHOTOS)}}, "required": ["subject"]}
    tasks = {
        "kind": {"prompt": "What is in this photo?", "choices": list(phrases.values())},
        "scene": {"prompt": "What is in this photo? Answer in JSON.", "schema": schema, "confidence": True},
    }
    summary, rows = run_locally(RECAPTION | {"input": {"uri": "known.parquet"}, "tasks": tasks}, ON_A_CPU)
    result = pipeline.Result.read(summary.output)
    kind, scene = result.evaluate("phrase", "kind").as_dict(), result.evaluate("name", "scene.subject").as_dict()
    assert (kind["accuracy"], kind["auc"], scene["accuracy"]) == (1, 1, 1), json.dumps([kind, scene])
    # The model's likeliest first token for `rocket` has only 0.45.
    assert all(0.6 < row["scene_info"]["confidence"]["subject"] < 1 for row in rows), rows
