"""A job between the user's own Ray Data steps."""

import json
import os
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import ray
from PIL import Image

import pipeline
from pipeline.io import storage
from tests.support import parted
from tests.support.jobs import picture, pixels, stand_in_job
from tests.support.stand_in import requests_seen

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("local_ray")]

NUMBERS = [1, 2, 1, 3, 2, 4]


@pytest.fixture
def job(tmp_path, cheap_model):
    job = stand_in_job(tmp_path, cheap_model, tasks={"caption": {"prompt": "Is it {{ title }}?"}})
    del job["input"]
    return job


def test_decoded_pictures_are_answered_between_two_maps_and_paid_for_once(tmp_path, job, oracle, monkeypatch):
    (tmp_path / "photos").mkdir()
    for at, number in enumerate(NUMBERS):
        (tmp_path / f"photos/{at}-{number}.png").write_bytes(picture(number))
    spies = {name: mock.Mock(wraps=getattr(storage, name)) for name in ("read_bytes", "write_bytes", "open_file")}
    for name, spy in spies.items():  # in the driver alone
        monkeypatch.setattr(storage, name, spy)

    def answered():
        photos = ray.data.read_images(str(tmp_path / "photos"), include_paths=True)
        titled = photos.map(lambda row: row | {"title": f"number {row['path'][-5]}", "caption": "old"})
        return pipeline.apply(titled, job).map(lambda row: row | {"asked": json.loads(row["caption"])["prompt"]})

    rows = sorted(answered().take_all(), key=lambda row: row["path"])
    for row, number in zip(rows, NUMBERS, strict=True):
        assert oracle.matches(row["caption"], number) and f"Is it number {number}?" in row["asked"]
        assert np.array_equal(row["image"], pixels(number)) and (row["input_caption"], row["error"]) == ("old", None)
    assert answered().count() == 6 and len(requests_seen(tmp_path / "seen")) == 4
    touched = [os.path.relpath(call.args[0], tmp_path / "out") for spy in spies.values() for call in spy.mock_calls]
    assert touched and not [path for path in touched if path.startswith(("_input/", "_originals/"))]


@pytest.mark.usefixtures("without_actors")
def test_other_kinds_of_picture_and_blocks_that_are_alike(tmp_path, job, oracle, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "3.png").write_bytes(picture(3))
    grey = pixels(4)[..., 0]
    cells = [picture(1), picture(1), b"broken", "3.png", Image.fromarray(pixels(5)), grey, np.dstack([grey] * 3)]
    del job["output"]
    for group, expected in ((cells[:3], [1, 1, None]), (cells[3:4], [3]), (cells[4:5], [5])):
        rows = pipeline.apply(ray.data.from_items([{"image": cell, "title": "x"} for cell in group]), job).take_all()
        rows.sort(key=lambda row: row["row_id"])
        assert [type(row["image"]) for row in rows] == list(map(type, group))
        for row, number in zip(rows, expected, strict=True):
            assert oracle.matches(row["caption"], number) if number else row["error"]["code"] == "undecodable"
    blocks = [ray.data.from_items([{"image": cell, "title": "x"}]) for cell in cells[5:]]
    one, other = pipeline.apply(blocks[0].union(blocks[1]), job).take_all()
    assert one["error"] is None and list(one["media_keys"]) == list(other["media_keys"])


@pytest.mark.usefixtures("without_actors")
def test_another_dataset_takes_the_outputs_place_and_its_answers(tmp_path, job, oracle):
    def answered(numbers):
        table = pa.table({"image": list(map(picture, numbers)), "title": ["x"] * len(numbers), "number": numbers})
        return pipeline.apply(ray.data.from_arrow(table), job)

    first, second = answered([1, 2, 3]), answered([3, 4])
    assert [oracle.matches(row["caption"], row["number"]) for row in second.take_all()] == [True, True]
    assert len(requests_seen(tmp_path / "seen")) == 4
    with pytest.raises(Exception, match="A later run has changed"):
        first.take_all()


def test_no_rows_give_none_and_mistakes_are_named(job):
    assert pipeline.apply(ray.data.range(2).filter(lambda _: False), job).count() == 0
    with pytest.raises(pipeline.ConfigError, match="not list"):
        pipeline.apply([picture(1)], job)
    with pytest.raises(pipeline.ConfigError, match="as a table"):
        pipeline.apply(ray.data.from_items([{"image": object()}]), job)


@pytest.mark.usefixtures("without_actors")
def test_documents_come_back_with_their_pages(tmp_path, job):
    (tmp_path / "a.pdf").write_bytes(data := parted.pdf([parted.text("One"), parted.text("Two")]))
    dataset = ray.data.read_binary_files(str(tmp_path / "a.pdf")).map(lambda row: row | {"title": "x"})
    rows = pipeline.apply(dataset, job, set={"input.pages": "each"}).take_all()
    assert [(row["page"], row["page_text"], row["title"]) for row in rows] == [(1, "One", "x"), (2, "Two", "x")]
    assert not any(row["error"] or "bytes" in row for row in rows)
    [row] = pipeline.apply(dataset, job, set={"input.pages": "all", "run.update": True}).take_all()
    assert (row["pages"], len(row["media_keys"]), row["bytes"], row["error"]) == (2, 2, data, None)
