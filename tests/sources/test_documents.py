import io

import numpy as np
import pypdfium2
import pytest
from PIL import Image

from pipeline.config.pages import Pages
from pipeline.errors import ConfigError
from pipeline.records import MediaInfo
from pipeline.sources import discover
from pipeline.sources.discovery import pieces
from pipeline.stages.scan import fetch_pixels, rescan_rows
from tests.sources.helpers import Read, b64, encode, jsonl, key, parquet, pixels, png, tar, write
from tests.support.parted import pdf, text, tiff

REPORT = pdf([text("Cover"), text("One"), text("Two")])
WORDS = ["Cover", "One", "Two"]


def opened(data):
    return np.asarray(Image.open(io.BytesIO(data)))


def test_a_row_for_each_page_beside_plain_pictures(tmp_path):
    write(tmp_path / "a.pdf", REPORT)
    write(tmp_path / "b.png", png(1))
    write(tmp_path / "c.tif", tiff([pixels(1), pixels(2)]))
    read = Read(tmp_path, pages="each")
    assert [row["row_id"] for row in read.rows] == [
        *("a.pdf#0/1", "a.pdf#0/2", "a.pdf#0/3", "b.png#0", "c.tif#0/1", "c.tif#0/2")
    ]
    assert read.column("page") == [1, 2, 3, None, 1, 2]
    assert read.column("pages") == [3, 3, 3, None, 2, 2]
    assert read.column("page_text") == [*WORDS, None, None, None]
    assert read.keys[3:] == [[key(1)], [key(1)], [key(2)]]
    fetched = read.fetch()
    stock = pypdfium2.PdfDocument(REPORT)[1].render(200 / 72).to_pil().convert("RGB")
    assert np.array_equal(opened(fetched[1][0]), stock)
    assert np.array_equal(opened(fetched[5][0]), pixels(2))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tar", tar([("x.pdf", REPORT), ("x.json", '{"n": 1}')])),
        ("a.parquet", parquet({"n": [1], "content": [REPORT]})),
        ("a.parquet", parquet({"n": [1], "pdf": [{"bytes": REPORT, "path": "x.pdf"}]})),
        ("a.jsonl", jsonl([{"n": 1, "document": b64(REPORT)}])),
        ("a.jsonl", jsonl([{"n": 1, "file": f"data:application/pdf;base64,{b64(REPORT)}"}])),
        ("a.csv", "n,pdf_path\n1,files/the report.pdf\n"),
    ],
    ids=range(6),
)
def test_documents_in_archives_and_columns(tmp_path, name, content):
    write(tmp_path / "files/the report.pdf", REPORT)
    read = Read(write(tmp_path / name, content), pages="each")
    assert read.column("page_text") == WORDS
    assert [int(n) for n in read.column("n")] == [1, 1, 1]
    assert "PDF-" not in str(read.columns) and "JVBER" not in str(read.columns)
    assert read.fetch(slice(2, 3)) == Read(tmp_path / "files", pages="3").fetch()
    assert Read(tmp_path / name).codes in (["unsupported_media"], ["undecodable"])


def test_a_range_is_one_row_that_fills_its_place_in_a_conversation(tmp_path):
    write(tmp_path / "a.pdf", REPORT)
    turn = {"role": "user", "content": "Before <image> after"}
    read = Read(write(tmp_path / "a.jsonl", jsonl([{"path": "a.pdf", "page": "x", "messages": [turn]}])), pages="1,3-")
    assert [part["type"] for part in read.messages[0][0]["content"]] == ["text", "image", "image", "text"]
    assert (read.column("page_text"), read.column("input_page")) == (["Cover\fTwo"], ["x"])
    each = Read(tmp_path / "a.pdf", pages="each 1, 3")
    assert read.keys == [each.keys[0] + each.keys[1]]
    assert read.fetch() == [[page for (page,) in each.fetch()]]
    assert Read(tmp_path / "a.pdf", pages="4-").codes == ["no_media"]
    assert Read(tmp_path / "a.pdf", {"media.max_per_row": 2}, pages="all").codes == ["too_large"]


@pytest.mark.parametrize("spelling", ["", "0", "3-1", "every", "1-2-3", "all 1", "-2"])
def test_bad_pages_are_refused(spelling):
    with pytest.raises(ConfigError, match=r"input\.pages must be"):
        Pages.parse(spelling)


def test_repeated_pages_share_a_key_and_the_smallest_difference_parts_them(tmp_path):
    scan = np.full((600, 1200, 3), 255, np.uint8)
    specked = scan.copy()
    specked[0, 0] = 250
    scans = [encode(each, "JPEG", quality=100) for each in (scan, specked)]
    others = [text("1", 0.05), text("7", 0.05), "9 9 0.3 0.3 re f", *scans]
    write(tmp_path / "a.pdf", pdf([text("Cover"), "", *others]))
    write(tmp_path / "b.pdf", pdf([scans[0], "q Q", text("Cover")]))
    keys = [own for (own,) in Read(tmp_path, pages="each").keys]
    assert len(set(keys[:7])) == 7
    assert keys[7:] == [keys[5], keys[1], keys[0]]
    assert len({own for (own,) in Read(tmp_path, {"dedupe.by": "bytes"}, pages="each").keys}) == 10


def test_bad_files_are_named_and_a_bad_page_costs_itself(tmp_path):
    scan = encode(pixels(1, 64, 64), "JPEG")
    whole = tiff([pixels(1), pixels(2), pixels(3)])
    write(tmp_path / "a.pdf", pdf([text("Secret")], encrypted=True))
    write(tmp_path / "b.pdf", REPORT[:40])
    write(tmp_path / "c.pdf", pdf([text("One"), None, scan, text("Four")]).replace(scan, bytes(len(scan))))
    write(tmp_path / "d.pdf", "<html>Not found</html>")
    write(tmp_path / "e.tif", whole[: len(whole) * 2 // 3 - 4])
    read = Read(tmp_path, pages="each")
    bad = "undecodable"
    assert read.codes == ["encrypted", bad, None, bad, bad, None, bad, None, None, bad]
    assert read.column("page") == [None, None, 1, 2, 3, 4, None, 1, 2, 3]
    assert read.errors[2].startswith("c.pdf: page 2: ")
    assert [len(media) for media in read.fetch()] == [int(not code) for code in read.codes]


@pytest.mark.slow
def test_limits_of_time_and_size(tmp_path):
    write(tmp_path / "a.pdf", pdf([text("One"), "0 0 m 288 144 l 0 144 l 288 0 l f " * 200_000, text("Three")]))
    assert Read(tmp_path, {"media.max_render_seconds": 0.3}, pages="each").codes == [None, "too_slow", None]
    write(tmp_path / "a.pdf", pdf([""], size=(14400, 14400)))
    (poster,) = Read(tmp_path, pages="each").rows[0]["media"]
    assert (poster["width"], poster["height"]) == (5000, 5000)
    write(tmp_path / "a.pdf", pdf([encode(pixels(1, 900, 900), "JPEG"), ""]))
    assert Read(tmp_path, {"media.max_pixels": 500_000}, pages="each").codes == ["too_large", None]


def test_a_page_is_upright_and_drawn_at_the_size_asked_for(tmp_path):
    write(tmp_path / "a.pdf", pdf(["1 0 0 rg 0 0 144 144 re f"], page_keys="/Rotate 90"))
    read = Read(tmp_path, {"media.measure": True}, pages="each")
    (row,) = read.rows
    assert [row["media_info"][0][name] for name in ("width", "height", "format")] == [400, 800, "pdf"]
    wanted = {row["place"]: [MediaInfo(**row["media"][0])]}
    ((_, (page,)),) = fetch_pixels(read.shards[0], read.job, wanted, None, lambda _: (30, 20))
    assert page.shape == (20, 30, 3)
    assert (page[:10] == (255, 0, 0)).all() and (page[10:] == 255).all()


@pytest.mark.parametrize(("dpi", "height"), [((300, 300), 6), ((204, 196), 6), ((204, 98), 12)])
def test_a_scanners_tiff_keeps_its_shape_and_a_fax_gets_it_back(tmp_path, dpi, height):
    page = Image.fromarray(pixels(1)).convert("1")
    read = Read(write(tmp_path / "a.TIF", tiff([page] * 2, dpi=dpi, compression="group4")), pages="each")
    assert [opened(data).shape for (data,) in read.fetch()] == [(height, 8, 3)] * 2


@pytest.mark.parametrize("compression", ["raw", "group4"])
def test_a_fax_that_is_stored_sideways_is_stretched_along_its_own_lines(tmp_path, compression):
    page = Image.new("1", (8, 6), "white")
    page.paste("black", (0, 0, 8, 3))
    fax = tiff([page] * 2, dpi=(204, 98), tiffinfo={274: 6}, compression=compression)
    read = Read(write(tmp_path / "a.tif", fax), pages="each")
    for (data,) in read.fetch():
        assert opened(data).shape == (8, 12, 3)
        assert (opened(data)[:, :5] == 255).all() and (opened(data)[:, 7:] == 0).all()
    assert read.codes == [None, None]


def test_a_mark_on_a_scan_parts_it_from_its_copy(tmp_path):
    plain = pdf([encode(pixels(1, 64, 64), "JPEG")], page_keys="/Annots[]")
    mark = "/Annots[<</Subtype/Square/Rect[9 9 12 12]/IC[0 0 0]>>]"
    for name, data in {
        "a": plain,
        "b": plain + b"\n",
        "c": pdf([encode(pixels(1, 64, 64), "JPEG")], page_keys=mark),
    }.items():
        write(tmp_path / f"{name}.pdf", data)
    first, copy, marked = Read(tmp_path, pages="each").keys
    assert first == copy != marked


def test_a_long_file_is_cut_into_shards_that_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ROWS", 4)
    write(tmp_path / "long.pdf", pdf([text(number) for number in range(1, 11)]))
    write(tmp_path / "short.pdf", REPORT)
    read = Read(tmp_path, pages="each")
    assert [len(scan.table) for scan in read.scans] == [3, 4, 4, 2]
    assert read.column("page_text")[3:] == [str(number) for number in range(1, 11)]
    assert len({data for (data,) in read.fetch()}) == 13
    monkeypatch.setattr(pieces, "_count_rows", None)
    assert discover(read.job.input, read.shards) == read.shards
    write(tmp_path / "long.pdf", pdf([text("Other")] * 10))
    assert [getattr(each, "code", None) for each in read.fetch()] == [None] * 3 + ["changed"] * 10


def test_a_file_that_comes_late_becomes_its_pages(tmp_path):
    write(tmp_path / "b.pdf", pdf([text("Here"), None]))
    table = write(tmp_path / "a.jsonl", jsonl([{"pdf": "b.pdf"}, {"pdf": "a.pdf", "n": 2}, {"pdf": "b.pdf"}]))
    read = Read(table, pages="each")
    assert read.codes == [None, "undecodable", "missing_file", None, "undecodable"]
    write(tmp_path / "a.pdf", REPORT)
    failed = [row["place"] for row in read.rows if row["error"]]
    again = rescan_rows(read.shards[0], read.job, read.scans[0].table, failed, None)
    assert again.to_pylist() == Read(table, pages="each").rows


def test_pdfs_are_left_alone_unless_asked_for(tmp_path):
    write(tmp_path / "a.pdf", REPORT)
    for uri in (tmp_path, tmp_path / "a.pdf"):
        with pytest.raises(ConfigError, match=r"unless input\.pages is set"):
            Read(uri)
    write(tmp_path / "b.png", png(1))
    assert Read(tmp_path).keys == [[key(1)]]
