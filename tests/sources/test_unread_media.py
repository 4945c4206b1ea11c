"""What looks like media in a row is read, or the row is an error that names it."""

import csv
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from pipeline.errors import ConfigError
from tests.sources.helpers import Read, b64, data_uri, jsonl, key, parquet, pixels, png, write

ASKED = {"tasks.answer.prompt": "Describe the picture."}
MP4 = b"\0\0\0\x18ftypisom\0\0\0\0isommp42" * 2


def as_csv(rows):
    file = io.StringIO()
    writer = csv.DictWriter(file, dict.fromkeys(name for row in rows for name in row))
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def as_parquet(rows):
    return parquet(
        {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}
    )


DUMPS = {"jsonl": jsonl, "csv": as_csv, "parquet": as_parquet}


@pytest.fixture
def read(tmp_path):
    for seed in range(3):
        write(tmp_path / f"{seed}.png", png(seed))
    return lambda rows, kind="jsonl", **settings: Read(
        write(tmp_path / f"a.{kind}", DUMPS[kind](rows)), ASKED, **settings
    )


@pytest.mark.parametrize("kind", DUMPS)
@pytest.mark.parametrize("cell", [data_uri, "{}.png".format])
def test_a_column_that_starts_late_is_read_or_named(read, kind, cell):
    def rows(count):
        return [{"front": cell(0)}] * count + [{"front": cell(0), "back": cell(1)}]

    soon = read(rows(40), kind)
    assert soon.fetch(slice(39, None)) == [[png(0)], [png(0), png(1)]]
    assert "base64" not in str(soon.columns)
    late = read(rows(1000), kind)
    assert late.codes == [None] * 1000 + ["unread_media"]
    assert "its back holds" in late.errors[0]
    assert read(rows(1000), kind, media=["front", "back"]).keys[-1] == [key(0), key(1)]


@pytest.mark.parametrize(
    ("row", "field", "what"),
    [
        ({"video": "clip.mp4"}, "video", "video"),
        ({"image": "0.png", "video_url": "https://example.invalid/watch?v=1"}, "video_url", "video"),
        ({"attachment": "scans/a.pdf"}, "attachment", "a PDF"),
        ({"image": "0.png", "scan": b64(b"%PDF-1.7" + bytes(40))}, "scan", "a PDF"),
        ({"meta": {"film": b64(MP4)}}, "meta.film", "video"),
        ({"meta": {"shot": "0.png"}}, "meta.shot", "not read"),
        ({"image": "0.png", "parts": [{"crop": data_uri(1)}]}, "parts.crop", "not read"),
        ({"data": {"image": "0.png", "image_2": "1.png"}}, "data.image_2", "not read"),
        ({"image": data_uri(0), "image_2": "1.png"}, "image_2", "not read"),
        ({"image": pixels(0).tolist()}, "image", "decoded pixels"),
        ({"image": "0.png", "crop": pixels(1).tolist()}, "crop", "decoded pixels"),
    ],
)
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_media_that_is_not_read_is_named(read, kind, row, field, what):
    (error,) = read([row], kind).errors
    assert f"its {field} holds" in error
    assert what in error
    assert read([row], kind, media=[]).errors == []


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_bytes_beside_an_embedded_picture_are_read_only_when_named(tmp_path, name):
    """The first release answered these rows from `image` alone, so reading both would change its answers unasked."""
    path, table = tmp_path / name, pa.table({"image": [png(0)], "mask": [png(1)]})
    (pq.write_table if name == "a.parquet" else feather.write_feather)(table, path)
    result = Read(path)
    assert result.codes == ["unread_media"]
    assert "its mask holds" in result.errors[0]
    assert "input.media" in result.errors[0]
    assert Read(path, media=["image"]).keys == [[key(0)]]
    assert Read(path, media=["image", "mask"]).keys == [[key(0), key(1)]]


def test_a_tensor_beside_a_picture_is_named(tmp_path):
    crops = pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack([pixels(1)]))
    path = write(tmp_path / "a.parquet", parquet({"image": [png(0)], "crop": crops}))
    assert "its crop holds decoded pixels" in Read(path).errors[0]
    assert Read(path, media=["image"]).keys == [[key(0)]]


@pytest.mark.parametrize(
    ("row", "seeds"),
    [
        ({"image": data_uri(0), "url": "https://example.invalid/a.jpg", "image_path": "a.jpg"}, [0]),
        ({"image": "0.png", "document": "a.pdf", "meta": {"image": "raw.tif", "video": "a.mp4"}}, [0]),
        ({"image": "0.png", "boxes": [[1, 2, 3, 4]] * 9, "vector": [0.5] * 3072, "image_size": [8, 6]}, [0]),
        ({"text": "See a.jpg for more", "source": "report.pdf", "home": "https://example.invalid/"}, []),
        ({"image_id": 7, "caption": "A cup."}, []),
        ({"image": "0.png", "mask": data_uri(1)}, [0, 1]),
    ],
)
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_notes_about_media_are_not_media(read, kind, row, seeds):
    result = read([row], kind)
    assert (result.keys, result.errors) == ([list(map(key, seeds))], [])


@pytest.mark.parametrize("kind", DUMPS)
def test_a_row_with_nothing_to_ask_about_is_an_error(read, kind):
    rows = [{"n": 0, "image": "0.png"}, {"n": 1}, {"n": 2, "question": "Why?"}]
    result = read(rows, kind)
    assert result.codes == [None, "no_media", None]
    assert "its image is empty" in result.errors[0]
    assert read(rows, kind, media_optional=True).errors == []


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_nested_field_is_found_or_named(read, kind):
    rows = [{"data": {"url": f"page/{n}", "image": data_uri(n), "sku": f"s{n}"}} for n in (1, 2)]
    for settings in ({}, {"media": ["data.image"]}):
        result = read(rows, kind, **settings)
        assert result.fetch() == [[png(1)], [png(2)]]
        assert result.column("data")[0] == {"url": "page/1", "image": None, "sku": "s1"}
    views = [{"sku": {"code": "x"}, "views": [{"shot": "1.png"}, {"shot": name}]} for name in ("0.png", "gone.png")]
    result = read(views, kind, media=["views.shot"], id="sku.code")
    assert result.fetch() == [[png(1), png(0)], []]
    assert "(sku.code x)" in result.errors[0]
    with pytest.raises(ConfigError, match=r"did you mean 'data\.image'"):
        read(rows, kind, media=["data.imge"])


@pytest.mark.parametrize("kind", DUMPS)
def test_an_id_finds_its_file(tmp_path, read, kind):
    for seed, name in enumerate(["10.png", "11.webp", "13.png", "13.jpg"]):
        write(tmp_path / "train" / name, png(seed))
    rows = [{"image_id": number, "label": "leaf"} for number in (11, 10, 12, 13)]
    for settings in ({}, {"media": ["image_id"]}):
        result = read(rows, kind, base=str(tmp_path / "train"), **settings)
        assert result.fetch() == [[png(1)], [png(0)], [], []]
        assert result.codes[2:] == ["missing_file", "bad_row"]
        assert ".jpg or .png" in result.errors[1]


@pytest.mark.parametrize(
    ("cell", "seeds"),
    [
        (png(0), [0]),
        ({"bytes": png(1), "path": None}, [1]),
        ([png(2), png(0)], [2, 0]),
        (["1.png", "0.png"], [1, 0]),
        ('["2.png", "1.png"]', [2, 1]),
    ],
    ids=range(5),
)
def test_cells_that_pandas_printed_into_a_csv(read, cell, seeds):
    result = read([{"n": 1, "snapshot": cell}], "csv")
    assert result.fetch() == [list(map(png, seeds))]
    assert "PNG" not in str(result.columns)


def test_a_row_may_share_the_picture_of_another_by_its_index(read):
    rows = [{"index": 5, "image": 7}, {"index": 6, "image": [b64(png(1)), b64(png(2))]}]
    result = read([*rows, {"index": 7, "image": b64(png(0))}, {"index": 8, "image": 99}], "csv")
    assert result.fetch() == [[png(0)], [png(1), png(2)], [png(0)], []]
    assert result.codes[3] == "missing_file"


def test_a_failed_download_is_not_unread_media(read):
    rows = [{"url": "https://example.invalid/a.jpg", "jpg": cell} for cell in (png(0), None)]
    assert read(rows, "parquet").codes == [None, "no_media"]
    assert read(rows, "parquet", media_optional=True).errors == []
