import json

import pytest

from pipeline.errors import ConfigError
from pipeline.sources import base
from pipeline.sources.formats import jsonscan
from tests.sources.helpers import Read, jsonl, png, write

ROWS = [{"image": f"{seed}.png", "question": f"Shelf {seed}?"} for seed in range(3)]
FILES = [{"id": seed, "file_name": f"{seed}.png"} for seed in range(3)]
BOXES = [{"image_id": 0, "bbox": [1, 2, float("nan"), 4], "note": 'a "]} '}] * 40
KEYED = {f"q{at}": row for at, row in enumerate(ROWS)}
PICTURES = [[png(seed)] for seed in range(3)]


@pytest.fixture(params=[(None, 1 << 16), (2, 1 << 16), (None, 16)], ids=["one line", "indented", "small reads"])
def read(request, tmp_path, monkeypatch):
    indent, chunk = request.param
    monkeypatch.setattr(jsonscan, "CHUNK", chunk)
    for seed in range(3):
        write(tmp_path / f"{seed}.png", png(seed))
    return lambda value, **settings: Read(write(tmp_path / "a.json", json.dumps(value, indent=indent)), **settings)


@pytest.mark.parametrize(
    ("value", "first"),
    [
        ({"info": {"year": 2017}, "annotations": BOXES, "images": FILES, "categories": [{"id": 1}]}, FILES[0]),
        (KEYED, {"key": "q0"} | ROWS[0]),
        ({f"img00{at}": row for at, row in enumerate(ROWS)}, {"key": "img000"} | ROWS[0]),
        ({"version": 2, "tasks": KEYED}, {"key": "q0"} | ROWS[0]),
        ({"status": "ok", "result": {"hits": ROWS, "tags": [{"name": "a"}]}}, ROWS[0]),
        ({f"{seed}.png": "A cup." for seed in range(3)}, {"key": "0.png", "value": "A cup."}),
    ],
)
def test_common_shapes_are_found(read, value, first):
    result = read(value)
    assert (result.fetch(), result.columns[0], result.damage) == (PICTURES, first, [])


@pytest.mark.parametrize(
    "value",
    [
        {"images": [{"path": "0.png"}, {"path": "1.png"}], "question": "Which?"},
        {"front": {"path": "0.png"}, "back": {"path": "1.png"}},
        {"shots": ["0.png", "1.png"], "qa": [{"question": "Which?"}]},
        {"title": "Two", "views": [{"path": "0.png"}, {"path": "1.png"}]},
    ],
)
def test_an_object_can_be_one_row(read, value):
    assert read(value).fetch() == [[png(0), png(1)]]


def test_a_note_among_keyed_rows_does_not_merge_them(read):
    assert read({"version": 2} | KEYED).fetch() == [[], *PICTURES]


def test_a_path_leads_to_the_rows(read):
    splits = {"train": ROWS[:1], "val": ROWS}
    with pytest.raises(ConfigError, match=r"'train' and 'val': choose with input\.rows"):
        read(splits)
    assert read(splits, rows="val").fetch() == PICTURES
    assert read({"data": [{"qas": ROWS[:2]}, {"title": "None"}, {"qas": ROWS[2:]}]}, rows="data.qas").columns == ROWS
    assert read({"id": ROWS[0]}, rows=".").columns == [{"key": "id"} | ROWS[0]]
    with pytest.raises(ConfigError, match="its other keys are train, val"):
        read(splits, rows="test")


def test_rows_are_not_parted_from_a_picture_outside_them(read):
    with pytest.raises(ConfigError, match="'image' outside its rows"):
        read([{"image": "0.png", "qas": [{"question": "Red?"}]}], rows="qas")


def test_a_path_is_followed_in_each_line(tmp_path):
    pages = [{"page": at, "hits": [{"prompt": f"{at}a"}, {"prompt": f"{at}b"}]} for at in range(2)]
    assert Read(write(tmp_path / "a.jsonl", jsonl(pages)), rows="hits").column("prompt") == ["0a", "0b", "1a", "1b"]


def test_a_large_keyed_file_is_split(read, monkeypatch):
    monkeypatch.setattr(base, "SHARD_BYTES", 1000)
    monkeypatch.setattr(base, "SHARD_ROWS", 40)
    result = read({f"q{at}": ROWS[at % 3] for at in range(99)})
    assert len(result.shards) == 3
    assert result.column("key") == [f"q{at}" for at in range(99)]
    assert result.fetch() == PICTURES * 33


def test_captions_beside_pictures_do_not_replace_them_as_the_input(tmp_path, read):
    write(tmp_path / "cup.png", png(3))
    read({"cup.png": "A cup."})
    assert Read(tmp_path).column("file_name") == ["0.png", "1.png", "2.png", "cup.png"]
