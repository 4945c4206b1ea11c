"""Pages and clips in the report, the exports and a result."""

import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.config.jobfile import load_job
from pipeline.notebook.session import _reading
from pipeline.report import write_report
from pipeline.report.markdown import export_markdown
from pipeline.report.training import export_webdataset
from tests.report.test_export import read_back, write_tar
from tests.support import by_rule, parted
from tests.support.jobs import picture, stand_in_job
from tests.support.local import run_locally

pytestmark = pytest.mark.slow

READ = {"prompt": "Say {{ page_text }}.", "max_tokens": 8, "when": "page_text != 'cover'"}


def document(*pages):
    return parted.pdf([page and parted.text(page) for page in pages])


@pytest.fixture
def job(tmp_path, cheap_model):
    (tmp_path / "in").mkdir()
    engine = {"backend": by_rule.BACKEND, "args": {"log": str(tmp_path / "seen")}}
    source = {"uri": str(tmp_path / "in"), "pages": "each"}
    return stand_in_job(tmp_path, cheap_model, input=source, engine=engine, tasks={"read": READ})


def written(folder):
    return {str(path.relative_to(folder)): path.read_text().strip().split("\n\n") for path in folder.rglob("*.md")}


def pictures(page):
    return [Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall(r'webp;base64,([^"]+)', page)]


def test_pages_are_joined_across_shards_and_none_is_missing_in_silence(job, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.sources.discovery.pieces.PIECE_ROWS", 2)
    (tmp_path / "in/2024").mkdir()
    (tmp_path / "in/2024/a.pdf").write_bytes(document("cover", "# One", "refuse", "need 99", "x", "x", "End", "x"))
    (tmp_path / "in/b.pdf").write_bytes(document("Alone"))
    (tmp_path / "in/locked.pdf").write_bytes(parted.pdf([""], encrypted=True))
    summary, rows = run_locally(job | {"tasks": {"page": READ}})
    counts = export_markdown(summary.output, str(tmp_path / "text"), where="page_text != 'x'")
    assert summary.shards > 3 and written(tmp_path / "text") == {
        "2024/a.pdf.md": [
            "<!-- page 1: skipped -->",
            *("<!-- page 2 -->", "# One"),
            "<!-- page 3: failed (refused) -->",
            *("<!-- page 4: cut short -->", "cut"),
            "<!-- pages 5 to 6: not exported -->",
            *("<!-- page 7 -->", "End"),
            "<!-- page 8: not exported -->",
        ],
        "b.pdf.md": ["<!-- page 1 -->", "Alone"],
        "locked.pdf.md": [f"<!-- failed ({rows[-1]['error']['code']}) -->"],
    }
    assert [counts[name] for name in ("answered", "failed", "skipped", "left_out", "files")] == [4, 2, 1, 3, 3]
    write_report(summary.output)
    assert {image.size for image in pictures((tmp_path / "out/_report.html").read_text())} == {(192, 96)}


def test_documents_in_a_tar(job, tmp_path):
    members = {"x.pdf": document("One", "Two"), "x.txt": b"old", "y.pdf": document("Three"), "z.png": picture(1)}
    write_tar(tmp_path / "in/a.tar", members)
    summary, _ = run_locally(job)
    export_markdown(summary.output, str(tmp_path / "text"))
    text = written(tmp_path / "text")
    assert (text["a.tar/0.md"][1::2], text["a.tar/1.md"][1], len(text)) == (["One", "Two"], "Three", 3)
    export_webdataset(summary.output, str(tmp_path / "kept"))
    one, two, three, plain = read_back(tmp_path / "kept")
    assert [each["__key__"] for each in (one, two, three, plain)] == ["x_1", "x_2", "y_1", "z"]
    assert (two["txt"], two["read.txt"], json.loads(two["answers.json"])["page"]) == (b"old", b"Two", 2)
    assert Image.open(io.BytesIO(two["png"])).size == (800, 400) and one["png"] != two["png"] and "pdf" not in two
    assert plain["png"] == picture(1)


def test_a_clip_keeps_its_file_and_shows_its_frames(job, tmp_path):
    clip = parted.write_clip(tmp_path / "a.mp4", map(parted.numbered, range(20))).read_bytes()
    write_tar(tmp_path / "in/a.tar", {"a.mp4": clip})
    summary, _ = run_locally(job | {"media": {"video": {"frames": 2}}, "tasks": {"read": {"prompt": "Say x."}}})
    export_webdataset(summary.output, str(tmp_path / "kept"))
    [sample] = read_back(tmp_path / "kept")
    frames = [Image.open(io.BytesIO(sample[name])) for name in ("0.png", "1.png")]
    frames += pictures(pipeline.Result.read(summary.output)._repr_html_())
    assert sample["mp4"] == clip and [parted.number_of(np.asarray(frame)) for frame in frames] == [5, 15] * 2


def test_a_result_of_pages_is_asked_again_with_its_pictures_and_columns(job, tmp_path):
    (tmp_path / "in/a.pdf").write_bytes(document("One", "Two"))
    summary, _ = run_locally(job)
    job |= {"output": {"uri": str(tmp_path / "again")}, "tasks": {"next": {"prompt": "Say {{ page }} {{ read }}."}}}
    again = _reading(load_job(job), pipeline.Result.read(summary.output), str(tmp_path / "staged"), None)
    _, second = run_locally(vars(again))
    assert [(row["next"], len(row["media_keys"])) for row in second] == [("1 One", 1), ("2 Two", 1)]
