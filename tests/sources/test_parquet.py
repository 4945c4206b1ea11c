import datetime
import decimal
import io
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.errors import ConfigError, ShardError
from pipeline.io.schemas import ROWS
from pipeline.sources import base, conform_columns, unify_columns
from tests.sources.helpers import Read, b64, data_uri, jsonl, key, parquet, png, write

CELLS = {
    "bytes": png,
    "struct": lambda seed: {"bytes": png(seed), "path": None},
    "struct with a path": lambda seed: {"bytes": None, "path": f"pictures/{seed}.png"},
    "path": lambda seed: f"pictures/{seed}.png",
    "windows path": lambda seed: f"pictures\\{seed}.png",
    "base64": lambda seed: b64(png(seed)),
    "base64 as bytes": lambda seed: b64(png(seed)).encode(),
    "data uri": data_uri,
}


@pytest.mark.parametrize("name", ["image", "snapshot"])
@pytest.mark.parametrize("form", CELLS)
def test_every_form_of_cell_and_lists_of_them(tmp_path, form, name):
    cell = CELLS[form]
    for seed in range(3):
        write(tmp_path / "pictures" / f"{seed}.png", png(seed))
    single = Read(write(tmp_path / "one.parquet", parquet({"n": [1, 2, 3], name: [cell(0), None, cell(1)]})))
    assert single.keys == [[key(0)], [], [key(1)]]
    assert single.fetch() == [[png(0)], [], [png(1)]]
    several = Read(write(tmp_path / "list.parquet", parquet({name: [[cell(2), cell(0)], [], [cell(1)]]})))
    assert several.keys == [[key(2), key(0)], [], [key(1)]]
    assert several.fetch(slice(2, 3)) == [[png(1)]]
    for read in (single, several):
        assert ("pictures" in str(read.columns)) == ("path" in form)
        assert "PNG" not in str(read.columns)
        assert "iVBOR" not in str(read.columns)


def test_media_bytes_are_kept_on_request(tmp_path):
    cells = [{"bytes": png(0), "path": "a.png"}]
    path = write(tmp_path / "a.parquet", parquet({"image": cells}))
    assert Read(path).columns == [{"image_path": "a.png"}]
    assert Read(path, {"output.keep_media": True}).column("image") == cells


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"url": "https://example.invalid/a.png", "jpg": png(0), "sha": b"\xff\xfb" * 8}, [0]),
        ({"image_url": "https://example.invalid/a.png", "image": png(0)}, [0]),
        ({"image": pa.scalar(None, pa.binary()), "image_path": "1.png"}, [1]),
        ({"image_1": "1.png", "image_2": "0.png", "photo": "by Ann"}, [1, 0]),
        ({"left": png(1), "right": png(0)}, [1, 0]),
        ({"Image Path": "1.png", "url": "https://example.invalid/page"}, [1]),
        ({"file_name": "0.png", "note": "copied from 1.png", "audio": "none"}, [0]),
        ({"prompt": "0.png", "text": "no picture"}, []),
    ],
)
def test_media_columns_are_detected(tmp_path, columns, expected):
    write(tmp_path / "0.png", png(0))
    write(tmp_path / "1.png", png(1))
    read = Read(write(tmp_path / "a.parquet", parquet({name: [value] for name, value in columns.items()})))
    assert (read.keys, read.errors) == ([[key(seed) for seed in expected]], [])


def test_media_is_found_after_rows_that_have_none(tmp_path):
    read = Read(write(tmp_path / "a.parquet", parquet({"snapshot": [None] * 200 + [png(0)]})))
    assert read.fetch(slice(200, None)) == [[png(0)]]


def test_named_columns_win_and_must_exist(tmp_path):
    path = write(tmp_path / "a.parquet", parquet({"left": [png(0)], "right": [png(1)]}))
    assert Read(path, media=["right", "left"]).keys == [[key(1), key(0)]]
    assert Read(path, media=[]).keys == [[]]
    for setting in ({"media": "rigth"}, {"id": "rigth"}, {"filter": "rigth == 1"}):
        with pytest.raises(ConfigError, match="did you mean 'right'"):
            Read(path, **setting)


def test_bad_cells_are_error_rows_among_good_ones(tmp_path):
    table = {"sku": list("abcd"), "image": [png(0), png(1)[:60], b"", png(2)]}
    read = Read(write(tmp_path / "a.parquet", parquet(table)), id="sku")
    assert read.codes == [None, "undecodable", "undecodable", None]
    assert read.errors[0].startswith("a.parquet row 1 (sku b): ")
    assert read.column("sku") == list("abcd")


@pytest.mark.parametrize("condition", [None, "n != 1"])
def test_columns_keep_their_types_and_values(tmp_path, condition):
    table = pa.table(
        {
            "n": pa.array([0, 1, 2], pa.int8()),
            "big": pa.array([2**64 - 1, 0, None], pa.uint64()),
            "when": pa.array([1, 2, 1_700_000_000_123_456_789], pa.timestamp("ns", "Asia/Tokyo")),
            "price": [decimal.Decimal("1.10"), None, decimal.Decimal("-0.01")],
            "day": [datetime.date(1, 1, 1)] * 3,
            "kind": pa.array(["a", "b", "a"]).dictionary_encode(),
            "view": pa.array(["x" * 20, "", None], pa.string_view()),
            "tags": pa.array([[("a", 1)], [], None], pa.map_(pa.string(), pa.int32())),
            "vector": pa.array([[1, 2]] * 3, pa.list_(pa.float32(), 2)),
            "uuid": pa.array([uuid.UUID(int=7).bytes] * 3, pa.uuid()),
            "error": ["mine", None, ""],
            "nothing": pa.nulls(3),
            "image": [png(0)] * 3,
        }
    )
    path = write(tmp_path / "a.parquet", parquet(table))
    expected = pq.read_table(path).drop_columns("image")
    expected = pa.concat_tables([expected[:1], expected[2:]]) if condition else expected
    scanned = pq.read_table(io.BytesIO(parquet(Read(path, filter=condition).scans[0].table)))
    user = scanned.drop_columns(ROWS.names).rename_columns(expected.column_names)
    assert user.schema.types == expected.schema.types
    assert user.to_pylist() == expected.to_pylist()


def test_text_that_is_not_utf8_spoils_only_its_row(tmp_path):
    titles = pa.array([b"caf\xe9", b"tea"]).view(pa.string())
    read = Read(write(tmp_path / "a.parquet", parquet({"title": titles, "image": [png(0), png(1)]})))
    assert (read.column("title"), read.codes) == ([None, "tea"], ["bad_row", None])


def test_a_heavy_row_group_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "SHARD_BYTES", 1)
    read = Read(write(tmp_path / "a.parquet", parquet({"n": list(range(70)), "image": list(map(png, range(70)))})))
    assert read.column("n") == list(range(70))
    assert read.fetch(slice(60, None)) == [[png(seed)] for seed in range(60, 70)]


def test_an_empty_shard_is_typed(tmp_path):
    table = pa.schema({"n": pa.int16(), "image": pa.binary()}).empty_table()
    scan = Read(write(tmp_path / "a.parquet", parquet(table))).scans[0]
    assert scan.table.schema == pa.schema([*ROWS, ("input.n", pa.int16())])
    assert (len(scan.table), scan.damage) == (0, None)


def test_hive_partitions_become_text_columns(tmp_path):
    write(tmp_path / "city=New%20York/zip=007/a.parquet", parquet({"image": [png(0)]}))
    write(tmp_path / "city=__HIVE_DEFAULT_PARTITION__/zip=8/a.parquet", parquet({"image": [png(1)]}))
    assert Read(tmp_path).columns == [{"city": "New York", "zip": "007"}, {"city": None, "zip": "8"}]
    assert Read(tmp_path, filter="zip == 8").fetch() == [[png(1)]]


def test_a_broken_row_group_spares_the_others(tmp_path):
    data = bytearray(parquet({"image": [png(seed) for seed in range(6)]}, row_group_size=2, use_dictionary=False))
    start = pq.read_metadata(io.BytesIO(data)).row_group(1).column(0).data_page_offset
    data[start : start + 20] = b"\xff" * 20
    read = Read(write(tmp_path / "a.parquet", bytes(data)))
    assert read.keys == [[key(seed)] for seed in (0, 1, 4, 5)]
    assert "row group 1" in read.damage[0]


@pytest.mark.parametrize("size", [0, 100])
def test_a_cut_file_is_unreadable(tmp_path, size):
    with pytest.raises(ShardError, match=r"a\.parquet cannot be read"):
        Read(write(tmp_path / "a.parquet", parquet({"image": [png(0)]})[:size]))


def test_changed_bytes_are_never_returned(tmp_path):
    path = write(tmp_path / "a.parquet", parquet({"image": [png(0), png(1), png(2)]}))
    read = Read(path)
    write(path, parquet({"image": [png(0), png(5)]}))
    same, swapped, gone = read.fetch()
    assert same == [png(0)]
    assert [(error.code, error.transient) for error in (swapped, gone)] == [("changed", True)] * 2
    path.unlink()
    assert [error.code for error in read.fetch()] == ["changed"] * 3


def unified(folder):
    tables = {scan.table["source"][0].as_py(): scan.table.drop_columns(ROWS.names) for scan in Read(folder).scans}
    schema = unify_columns({name: table.schema for name, table in tables.items()})
    return pa.concat_tables(conform_columns(table, schema) for table in tables.values())


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (pa.array([1], pa.int8()), pa.array([2**40]), [1, 2**40]),
        (pa.array([-1], pa.int32()), pa.array([2**32 - 1], pa.uint32()), [-1, 2**32 - 1]),
        (pa.array([2**24 + 1], pa.int32()), pa.array([0.5], pa.float32()), [2**24 + 1, 0.5]),
        (pa.nulls(1), pa.array([["a"]]), [None, ["a"]]),
        (pa.array([[]]), pa.array([[{"a": 1}]]), [[], [{"a": 1}]]),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"], pa.large_string()), ["a", "b"]),
        (
            pa.array([{"b": 1, "a": None}]),
            pa.array([{"a": "x", "c": True}]),
            [{"a": None, "b": 1, "c": None}, {"a": "x", "b": None, "c": True}],
        ),
    ],
)
def test_differing_columns_are_widened(tmp_path, first, second, expected):
    write(tmp_path / "a.parquet", parquet({"x": first, "only": [1]}))
    write(tmp_path / "b.parquet", parquet({"x": second}))
    assert unified(tmp_path).to_pydict() == {"input.x": expected, "input.only": [1, None]}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([1], ["1"]),
        ([2**53 + 1], [0.5]),
        ([-1], pa.array([2**63], pa.uint64())),
        ([True], [1]),
        (pa.array([0], pa.timestamp("ms")), pa.array([0], pa.timestamp("ms", "UTC"))),
    ],
)
def test_a_clash_is_refused_by_name(tmp_path, first, second):
    write(tmp_path / "a.parquet", parquet({"x": first}))
    write(tmp_path / "b.parquet", parquet({"x": second}))
    with pytest.raises(ConfigError, match=r"'x' is .* in a\.parquet but .* in b\.parquet"):
        unified(tmp_path)


def test_json_shards_that_disagree_meet_in_text(tmp_path):
    write(tmp_path / "a.jsonl", jsonl([{"x": 1, "y": [1]}]))
    write(tmp_path / "b.jsonl", jsonl([{"x": "007", "y": [0.5]}]))
    assert unified(tmp_path).to_pydict() == {"input.x": ["1", "007"], "input.y": [[1], [0.5]]}
