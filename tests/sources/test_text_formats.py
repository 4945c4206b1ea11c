import bz2
import csv
import gzip
import io
import json
import lzma
import subprocess
import sys

import pyarrow as pa
import pytest

from pipeline.errors import ConfigError, ShardError
from tests.sources.helpers import Read, b64, data_uri, jsonl, key, png, write

ROWS = [
    {"id": "007", "image": "0.png", "title": "Café, crème; 1|2"},
    {"id": "1.50", "image": "1.png", "title": 'Say "hi"\u2028 '},
    {"id": "NA", "image": "0.png", "title": ""},
]
SAVED = {
    "plain": lambda text: text.encode(),
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}


def delimited(rows, delimiter=",", **options):
    file = io.StringIO()
    writer = csv.DictWriter(file, rows[0], delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


TEXTS = {
    "comma.csv": delimited(ROWS),
    "semicolon.csv": delimited(ROWS, ";"),
    "pipe.csv": delimited(ROWS, "|", quoting=csv.QUOTE_ALL),
    "tab.tsv": delimited(ROWS, "\t"),
    "tab.txt": delimited(ROWS, "\t"),
    "spaced.csv": 'id, image, title\n007, 0.png, "Café, crème; 1|2"\n1.50, 1.png, "Say ""hi""\u2028 "\nNA, 0.png, \n',
    "fenced.json": f"```json\n{json.dumps(ROWS, indent=2)}\n```\n",
    "lines.jsonl": jsonl(ROWS),
    "lines.json": jsonl(ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS, "count": 3}),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "unnamed": jsonl(ROWS),
}


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "0.png", png(0))
    write(tmp_path / "1.png", png(1))
    return tmp_path


def assert_clean(read):
    assert read.columns == ROWS
    assert [row["source_row"] for row in read.rows] == [0, 1, 2]
    assert read.fetch() == [[png(0)], [png(1)], [png(0)]]
    assert read.damage == []


@pytest.mark.parametrize("name", TEXTS)
def test_files_as_people_save_them(folder, name):
    for save in SAVED.values():
        assert_clean(Read(write(folder / name, save(TEXTS[name]))))


@pytest.mark.parametrize(
    "above",
    ["Photos\n", "Photos,,\n,,\n", "Stock list\nExported 1 May, 2026\n\n", "sep=,\n", "# by Ann; see notes\n"],
)
def test_a_title_above_the_header_is_passed_over(folder, above):
    assert_clean(Read(write(folder / "a.csv", above + delimited(ROWS) + ",,\n")))


def test_no_row_is_taken_for_a_title(folder):
    assert Read(write(folder / "a.csv", ",shot,kind\n0,0.png,photo\n1,1.png,image\n")).keys == [[key(0)], [key(1)]]
    assert Read(write(folder / "a.csv", "prompt\nimage\nOne; two\n")).column("prompt") == ["image", "One; two"]
    assert Read(write(folder / "a.csv", "My shots\n\nimage\n0.png\n")).keys == [[key(0)]]


def test_header_case_and_spaces(folder):
    read = Read(write(folder / "a.csv", ' IMAGE , Prompt, "Alt Text",\n0.png,Hi,x,\n'), filter="alt_text == 'x'")
    assert read.columns == [{"IMAGE": "0.png", "Prompt": "Hi", "Alt Text": "x"}]
    assert read.messages[0][0]["content"] == [{"type": "image"}, {"type": "text", "text": "Hi"}]


@pytest.mark.parametrize(
    ("content", "titles"),
    [
        ("image, title\n0.png,\n1.png, Two\n", ["", "Two"]),
        ("image, title, note\n0.png, One,\n1.png, Two, x\n", ["One", "Two"]),
        ('image, title, note\n0.png,,\n1.png, "Two, three", x\n', ["", "Two, three"]),
        ("image, title\n0.png,\n1.png,Two\n0.png, Three\n", ["", "Two", " Three"]),
        ('image, note, title\n0.png,"a, b", One\n1.png, c, Two\n', ["One", "Two"]),
        ("image,title\n0.png,\n1.png, Two\n", ["", " Two"]),
    ],
)
def test_empty_and_quoted_cells_do_not_decide_whether_spaces_follow_commas(folder, content, titles):
    assert Read(write(folder / "a.csv", content)).column("title") == titles


def test_a_stated_byte_order_and_leading_padding_are_respected(folder):
    caption = "一只猫"  # its first byte is zero, as that of big-endian Latin text is
    write(folder / "0.txt", caption.encode("utf-16-le"))
    assert Read(folder, encoding="utf-16-le").column("caption") == [caption, None]
    assert_clean(Read(write(folder / "a.jsonl", "\0" * 8 + jsonl(ROWS))))


def test_a_space_before_base64_is_not_part_of_it(folder):
    assert Read(write(folder / "a.csv", f"id,image\n1, {b64(png(0))}\n")).fetch() == [[png(0)]]


def test_quoted_line_breaks_and_long_cells(folder):
    rows = [{"image": "0.png", "title": f"line\r\n\n{at}," * 20_000} for at in range(3)]
    assert Read(write(folder / "a.csv", delimited(rows))).columns == rows


def test_a_stray_quote_or_delimiter_spoils_one_row(folder):
    read = Read(write(folder / "a.csv", 'image,title\n0.png,"open\n1.png,a,b\n1.png,5" nail\n0.png\n'))
    assert read.codes == ["bad_row", "bad_row", None, None]
    assert [error.split(":")[0] for error in read.errors] == ["a.csv line 2", "a.csv line 3"]
    assert read.column("title")[2:] == ['5" nail', ""]
    assert "ends before the column 'image'" in Read(write(folder / "a.csv", "id,image\n1,0.png\n2")).errors[0]
    tabbed = Read(write(folder / "a.tsv", 'image\ttitle\n0.png\t"Hi" she said\n1.png\t"open\n0.png\tend\n'))
    assert tabbed.column("title") == ['"Hi" she said', '"open', "end"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [("0.png,a\n1.png,b\n", "add a header"), ("image,a,a\n0.png,1,2\n", "'a' twice"), (b"PK\3\4\0\0", "spreadsheet")],
)
def test_an_ambiguous_table_is_refused_with_the_cause(folder, content, cause):
    with pytest.raises(ShardError, match=cause):
        Read(write(folder / "a.csv", content))


@pytest.mark.parametrize("name", ["comma.csv", "lines.jsonl"])
def test_a_legacy_encoding_is_named_not_guessed(folder, name):
    path = write(folder / name, TEXTS[name].encode("cp1252", "ignore"))
    read = Read(path)
    assert read.codes == ["bad_row", None, None]
    assert "input.encoding" in read.errors[0]
    assert Read(path, encoding="cp1252").column("title")[0] == ROWS[0]["title"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"image": "0.png"', "not valid JSON"),
        ("[1, 2]", "not a JSON object"),
        ('{"a": 1, "a": 2}', "two different values"),
        ('{"a": "\\ud83d"}', "surrogate"),
        ('{"a": ' + "[" * 40 + "]" * 40 + "}", "input.max_depth"),
        ('{"a": ' + "[" * 50_000, "input.max_depth"),
        ('{"a": "' + "x" * 300_000 + '"}', "input.max_line_bytes"),
        ('{"image": 5}', "not bytes, a path or a URL"),
        ('{"image": "data:image/png;base64,@@@"}', "base64"),
        ('{"image": "a\\u0000.png"}', "not a valid path"),
        ('{"image": "gone.png"}', "gone.png: the file does not exist"),
        ('{"image": ["0.png", "0.png", "0.png"]}', "media.max_per_row"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_line_is_one_error_with_its_number(folder, line, cause):
    path = write(folder / "a.jsonl", f'{{"image": "0.png"}}\n\n{line}\n{{"image": "1.png"}}\n')
    read = Read(path, {"media.max_per_row": 2}, max_line_bytes=100_000)
    assert read.keys == [[key(0)], [], [key(1)]]
    assert read.errors[0].startswith("a.jsonl line 3: ")
    assert cause in read.errors[0]


def test_json_values_keep_their_types(folder):
    rows = [
        {"n": 2**63 - 1, "mixed": 1, "list": [], "wide": 2**70, "flag": True, "long": "x" * 2_000_000},
        {"n": None, "mixed": "one", "list": [{"a": 1.5}], "wide": 1, "flag": 0, "date": "2024-01-01"},
    ]
    read = Read(write(folder / "a.jsonl", jsonl(rows)))
    for name in ("n", "list", "long", "date"):
        assert read.column(name) == [row.get(name) for row in rows]
    assert [read.column(name) for name in ("mixed", "wide", "flag")] == [["1", "one"], [str(2**70), "1"], ["true", "0"]]


def test_rows_may_differ_in_where_their_media_is(folder):
    rows = [{"prompt": "text only"}] * 50 + [{"image": data_uri(0)}, {"images": ["1.png", "0.png"], "image": None}]
    path = write(folder / "a.jsonl", jsonl(rows))
    assert Read(path).fetch(slice(49, None)) == [[], [png(0)], [png(1), png(0)]]
    assert Read(path, media="images").keys[50:] == [[], [key(1), key(0)]]
    with pytest.raises(ConfigError, match="'picture'"):
        Read(path, media="picture")


def test_a_bad_element_spoils_only_itself(folder):
    read = Read(write(folder / "a.json", '[\n{"image": "0.png"},\n{"image": oops},\n7,\n{"image": "1.png"}]'))
    assert read.keys == [[key(0)], [], [], [key(1)]]
    assert read.errors[0].startswith("a.json line 3")


@pytest.mark.parametrize(("name", "dump"), [("a.json", json.dumps), ("a.jsonl.gz", jsonl), ("a.csv.gz", delimited)])
def test_a_cut_file_keeps_its_whole_rows(folder, name, dump):
    rows = [{"id": str(at), "prompt": key(at % 7) * (at % 5)} for at in range(3000)]
    data = gzip.compress(dump(rows).encode()) if name.endswith("gz") else dump(rows).encode()
    read = Read(write(folder / name, data[: len(data) // 2]))
    assert 1000 < len(read.rows) < 2000
    assert read.columns == rows[: len(read.rows)]
    assert f"{name} is damaged" in read.damage[0]


@pytest.mark.parametrize(("name", "content"), [("a.jsonl", ""), ("a.json", "[]"), ("a.csv", ""), ("a.csv", "image\n")])
def test_an_empty_file_is_a_shard_with_no_rows(folder, name, content):
    read = Read(write(folder / name, content), media="image")
    assert (len(read.scans), read.rows, read.damage) == (1, [], [])


@pytest.mark.parametrize(
    ("content", "column", "values"),
    [
        ("sku,kind,mode\nA1,manual,print\nA2,photo,image\nA3,record,vinyl\n", "sku", ["A1", "A2", "A3"]),
        (",kind,mode\n0,photo,print\n1,record,vinyl\n", "kind", ["photo", "record"]),
        ("word\ncat\nimage\ndog\n", "word", ["cat", "image", "dog"]),
        ("Exported,May\nid,prompt\n1,Hi\n", "prompt", ["Hi"]),
    ],
)
def test_familiar_words_in_a_row_do_not_make_it_the_header(folder, content, column, values):
    assert Read(write(folder / "a.csv", content)).column(column) == values


@pytest.mark.parametrize("gap", [" ", "\t"])
def test_a_list_of_names_and_classes_needs_no_header(folder, gap):
    write(folder / "my shot.png", png(2))
    read = Read(write(folder / "val.txt", f"0.png{gap}7\nmy shot.png{gap}12\n"))
    assert (read.fetch(), read.column("label")) == ([[png(0)], [png(2)]], ["7", "12"])


CAPPED = """
import resource, sys
from pipeline.errors import MmpipeError
from tests.sources.helpers import Read
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + (500 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
try:
    print(Read(sys.argv[1]).damage)
except MmpipeError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it caps memory through /proc")
@pytest.mark.parametrize(
    ("name", "start", "line"),
    [
        ("a.jsonl.gz", b"", b"\n"),
        ("a.json.gz", b'[{"prompt": "Hi"},', b"\n"),
        ("a.csv.gz", b"prompt,n\nHi,1\n", b",\n"),
    ],
)
def test_a_gigabyte_of_blank_lines_is_refused_within_caps(folder, name, start, line):
    path = write(folder / name, gzip.compress(start) + gzip.compress(line * (10**7 // len(line))) * 100)
    assert path.stat().st_size < 1 << 20
    done = subprocess.run([sys.executable, "-c", CAPPED, path], capture_output=True, text=True, check=True)
    assert "over 1,100,000 blank lines" in done.stdout
