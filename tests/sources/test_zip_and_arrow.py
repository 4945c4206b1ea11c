import io
import json
import zipfile

import datasets
import pyarrow as pa
import pytest

from pipeline.errors import ShardError
from pipeline.io import storage
from pipeline.sources import base, discover
from pipeline.sources.formats.arrow import ArrowReader
from tests.sources.helpers import Read, key, parquet, png, write

FILES = {
    "photos/b.png": png(1),
    "photos/a.png": png(0),
    "photos/a.txt": "A caption",
    "photos/mask.png": png(2),
    "photos/metadata.csv": "file_name,title,mask\nb.png,Bee,mask.png\n",
    "photos/notes.docx": "PK",
    "photos/@eaDir/a.png/thumb.png": png(9),
    "__MACOSX/photos/._a.png": "junk",
}


def zipped(files, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


@pytest.mark.parametrize("remote", [False, True])
def test_a_zip_gives_the_rows_of_its_folder(tmp_path, remote):
    for name, content in FILES.items():
        write(tmp_path / "unpacked" / name, content)
    uri = f"memory://{tmp_path.name}/a.zip" if remote else str(tmp_path / "a.zip")
    storage.write_bytes(uri, zipped({"photos/": "", **FILES}))
    read, folder = Read(uri), Read(tmp_path / "unpacked")
    assert read.columns == folder.columns
    assert read.fetch() == folder.fetch() == [[png(0)], [png(1), png(2)]]
    assert [row["row_id"] for row in read.rows] == ["a.zip/photos/a.png#0", "a.zip/photos/b.png#0"]
    assert read.scans[0].skipped == {".docx": 1, ".png": 1}


def test_a_large_zip_is_split(tmp_path, monkeypatch):
    path = write(tmp_path / "a.zip", zipped({f"{at}.png": png(at) for at in range(5)} | {"a.md": ""}))
    whole = Read(path)
    monkeypatch.setattr(base, "SHARD_BYTES", 2 * len(png(0)))
    pieces = Read(tmp_path)
    assert [scan.skipped for scan in pieces.scans] == [{".md": 1}, {}, {}]
    assert ([row["row_id"] for row in pieces.rows], pieces.fetch()) == (
        [r["row_id"] for r in whole.rows],
        whole.fetch(),
    )


def test_a_loose_photo_does_not_replace_the_zips_that_were_read(tmp_path):
    write(tmp_path / "a.zip", zipped(FILES))
    write(tmp_path / "about.json", '{"by": "Ann"}')
    before = Read(tmp_path)
    write(tmp_path / "cover.png", png(5))
    assert [shard.name for shard in discover(before.job.input, before.shards)] == ["a.zip"]


@pytest.mark.parametrize(("stored", "encoding"), [("utf-8", None), ("cp437", None), ("cp1252", "cp1252")])
def test_names_that_the_zip_does_not_mark_as_unicode(tmp_path, stored, encoding):
    name = "café.png".encode(stored)
    data = zipped({"x" * (len(name) - 4) + ".png": png(0)}).replace(b"x" * (len(name) - 4) + b".png", name)
    assert Read(write(tmp_path / "a.zip", data), encoding=encoding).column("file_name") == ["café.png"]


def test_bad_members_of_a_zip_are_error_rows(tmp_path):
    files = {"0.png": png(0), "1.png": png(1), "2.png": bytes(9000), "3.png": png(3), "3.mp4": "clip"}
    data = zipped(files, zipfile.ZIP_STORED).replace(png(1), png(1)[::-1])
    read = Read(write(tmp_path / "a.zip", data), {"media.max_bytes": 5000})
    assert read.codes == [None, "undecodable", "too_large", None, "unsupported_media"]
    assert "a.zip/1.png: 1.png: it cannot be unpacked" in read.errors[0]


@pytest.mark.parametrize(
    ("data", "message"), [(zipped(FILES)[:-30], "cut short"), (zipped({"a.csv": "n\n1"}), "unpack it")], ids=range(2)
)
def test_a_zip_that_gives_no_rows_fails(tmp_path, data, message):
    with pytest.raises(ShardError, match=message):
        Read(write(tmp_path / "a.zip", data))


def test_a_dataset_that_was_saved_to_disk(tmp_path):
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["cup", "jug"])})
    columns = {"image": [{"bytes": png(at), "path": None} for at in range(2)], "label": [1, 0]}
    datasets.DatasetDict(train=datasets.Dataset.from_dict(columns, features)).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).filter(lambda label: label == 1, input_columns="label")
    assert list(tmp_path.glob("train/cache-*.arrow"))
    read = Read(tmp_path)
    assert (read.fetch(), read.column("label")) == ([[png(0)], [png(1)]], [1, 0])
    (shard,) = read.shards
    with ArrowReader(shard.uri, shard.name, {}, read.job.input) as reader:
        for schema in (reader.empty_columns().schema, next(reader.records()).values.batch.schema):
            assert json.loads(schema.metadata[b"huggingface"])["info"]["features"]["label"]["names"] == ["cup", "jug"]


def arrow(count, new=pa.ipc.new_stream):
    table, file = pa.table({"n": range(count), "image": [png(at) for at in range(count)]}), io.BytesIO()
    with new(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=70)
    return file.getvalue()


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("remote", [False, True])
def test_arrow_streams_and_files_in_pieces(tmp_path, monkeypatch, new, remote):
    uri = f"memory://{tmp_path.name}/a.arrow" if remote else str(tmp_path / "a.arrow")
    storage.write_bytes(uri, arrow(150, new))
    monkeypatch.setattr(base, "SHARD_ROWS", 70)
    monkeypatch.setattr(base, "SHARD_BYTES", 100_000)
    read = Read(uri)
    assert len(read.shards) == (1 if remote else 2)
    assert read.column("n") == [row["source_row"] for row in read.rows] == list(range(150))
    assert read.fetch(slice(1, None, 2)) == [[png(at)] for at in range(1, 150, 2)]


def test_a_cut_arrow_stream_keeps_its_whole_batches(tmp_path):
    read = Read(write(tmp_path / "a.arrow", arrow(150)[:-900]))
    assert read.keys == [[key(at)] for at in range(140)]
    assert "a.arrow is damaged" in read.damage[0]


def test_an_arrow_copy_beside_other_tables_is_not_read_as_well(tmp_path):
    write(tmp_path / "a.arrow", arrow(1))
    write(tmp_path / "a.parquet", parquet({"image": [png(0)]}))
    assert [shard.name for shard in Read(tmp_path).shards] == ["a.parquet"]
