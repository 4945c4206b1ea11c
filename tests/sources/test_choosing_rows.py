import datetime

import pytest

from pipeline import media
from pipeline.errors import ConfigError
from tests.sources.helpers import Read, jsonl, parquet, png, write

TABLE = {
    "n": [0, 1, 2, 3],
    "width": [100, 512, None, 2000],
    "Main Language": ["en", "de", "a = b", None],
    "ok": [True, False, True, None],
    "day": [datetime.date(2026, 1, day) for day in (1, 2, 3, 4)],
}
CSV = "n,width,Main Language,ok,day\n0,100,en,TRUE,2026-01-01\n1,512,de,false,2026-01-02\n"
CSV += "2,,a = b,1,2026-01-03\n3,2000,,,2026-01-04\n"


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("width >= 512", [1, 3]),
        ("100 < width < 2000.5", [1, 3]),
        ("width is null or n = 0", [0, 2]),
        ("`Main Language` in ['en', 'de'] AND NOT ok", [1]),
        ("main_language == 'a = b'", [2]),
        ("main_language not in ('en',) and width <> 512", [2, 3]),
        ("'e' in main_language", [0, 1]),
        ("day > '2026-01-02'", [2, 3]),
        ("n < -1", []),
    ],
)
def test_a_filter_reads_typed_and_text_cells_alike(tmp_path, condition, kept):
    for path in (write(tmp_path / "a.parquet", parquet(TABLE)), write(tmp_path / "a.csv", CSV)):
        read = Read(path, filter=condition)
        assert [row["source_row"] for row in read.rows] == kept
        assert (read.errors, read.scans[0].rows_seen) == ([], 4)


@pytest.mark.parametrize("condition", ["", "width >", "len(title) > 3", "n + 1 > 2", "1 == 1", "(" * 500])
def test_anything_else_is_refused(tmp_path, condition):
    with pytest.raises(ConfigError, match=r"input\.filter"):
        Read(tmp_path, filter=condition)


def test_a_row_that_cannot_be_judged_is_an_error(tmp_path):
    rows = [{"meta": {"score": 9}}, {"meta": {"score": "high"}}, {"meta": None}]
    assert Read(write(tmp_path / "a.jsonl", jsonl(rows)), filter="meta.score > 5").codes == [None, "bad_row"]


def test_two_text_columns_are_ordered_as_numbers(tmp_path):
    path = write(tmp_path / "a.csv", "width;height\n1200;800\n900;1600\n1,200;1,000\nn/a;800\n2026-02-01;2026-01-31\n")
    read = Read(path, filter="width > height")
    assert read.column("width") == ["1200", "1,200", "n/a", "2026-02-01"]
    assert read.codes == [None, "bad_row", "bad_row", None]


def test_a_sample_is_repeatable_and_nested(tmp_path):
    path = write(tmp_path / "a.parquet", parquet({"n": list(range(2000))}))
    tenth = Read(path, sample=0.1).column("n")
    assert 150 < len(tenth) < 250
    assert tenth == Read(path, sample=0.1).column("n") != Read(path, sample=0.1, seed=1).column("n")
    assert set(tenth) < set(Read(path, sample=0.2).column("n"))


def test_rows_left_out_and_exact_copies_are_not_decoded(tmp_path, monkeypatch):
    decoded = []
    identify = media.identify
    monkeypatch.setattr(media, "identify", lambda data, *rest: decoded.append(data) or identify(data, *rest))
    path = write(tmp_path / "a.parquet", parquet({"n": list(range(40)), "image": [png(n // 2) for n in range(40)]}))
    read = Read(path, sample=0.7, filter="n >= 20")
    assert decoded == list(dict.fromkeys(png(n // 2) for n in read.column("n")))
    assert 0 < len(decoded) < len(read.rows) < 20
