"""Pictures come back from every kind of input, and the output may be in a bucket."""

import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.io import storage
from pipeline.report import export_batch, write_report
from pipeline.report.markdown import export_markdown
from pipeline.report.training import export_webdataset
from tests.support.jobs import picture


def folder(path):
    for number in range(3):
        (path / f"{number}.png").write_bytes(picture(number))


def tar(path):
    with tarfile.open(path / "a.tar", "w") as archive:
        for number in range(3):
            member = tarfile.TarInfo(f"{number}.png")
            member.size = len(picture(number))
            archive.addfile(member, io.BytesIO(picture(number)))


def paths_in_csv(path):
    folder(path)
    (path / "rows.csv").write_text("image\n0.png\n1.png\n2.png\n")


def six_in_a_row(path):
    pq.write_table(pa.table({"images": [[picture(number) for number in range(6)]]}), path / "a.parquet")


@pytest.mark.parametrize(("write", "pictures"), [(folder, 3), (tar, 3), (paths_in_csv, 3), (six_in_a_row, 4)])
def test_pictures_are_read_again(tmp_path, begin, write, pictures):
    write(tmp_path / "in")
    job = begin().index().answer(lambda *_: {"text": "A picture."}).finish()
    page = storage.read_bytes(write_report(job.uri)).decode()
    assert page.count('<img src="data:image/webp') == pictures
    assert ("and 2 more" in page) == (write is six_in_a_row)


@pytest.mark.s3
def test_an_output_in_a_bucket(tmp_path, begin, store):
    for name in "ab":
        request = {"custom_id": name, "body": {"messages": [{"role": "user", "content": name}]}}
        (tmp_path / f"in/{name}.jsonl").write_text(json.dumps(request))
    job = begin(tasks={"reply": {}}).index().answer(lambda *_: {"text": "From afar."}).finish()
    uri = storage.join(store.uri, "out")
    for path in filter(lambda path: path.is_file(), job.folder.rglob("*")):
        storage.write_bytes(storage.join(uri, str(path.relative_to(job.folder))), path.read_bytes())
    assert write_report(uri) == f"{uri}/_report.html"
    assert storage.read_bytes(f"{uri}/_report.html").count(b"From afar.") == 2
    lines = storage.read_bytes(export_batch(uri, f"{uri}.jsonl")["file"]).splitlines()
    assert [json.loads(line)["custom_id"] for line in lines] == ["a", "b"]
    storage.write_bytes(f"{uri}-tars/mmpipe-000009.tar", b"an earlier export")
    assert export_webdataset(uri, f"{uri}-tars", "custom_id == 'b'")["files"] == 1
    [name] = storage.list_names(f"{uri}-tars")
    assert b"From afar." in storage.read_bytes(f"{uri}-tars/{name}")
    export_markdown(uri, f"{uri}-text")
    assert storage.read_bytes(f"{uri}-text/a.jsonl/0.md") == b"From afar.\n"
