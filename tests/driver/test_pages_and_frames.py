"""Whole jobs over documents and clips."""

import functools
import http.server
import json
import re
import threading

import av
import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.cli import main
from pipeline.config.jobfile import load_job
from pipeline.errors import ConfigError, RowError
from pipeline.io import storage
from pipeline.media import parts
from pipeline.planning.resolved import ResolvedJob
from pipeline.records import MediaInfo
from pipeline.sources.discovery import pieces
from pipeline.stages.load import Preparer
from pipeline.stages.parcels import Item, Parcel
from tests.docs.reader import EXAMPLE, ROOT
from tests.ops.engine import BACKEND
from tests.sources.helpers import Read, jsonl, write
from tests.support.checkpoints import write_checkpoint
from tests.support.jobs import picture, pixels, read_output, run_command, save_job
from tests.support.local import run_locally
from tests.support.parted import number_of, numbered, pdf, text, tiff, write_clip

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "in/a.pdf", pdf([text("Cover"), "", text("One"), ""]))
    write(tmp_path / "in/b.pdf", pdf([text("Cover"), text("Two"), None]))
    write(tmp_path / "in/c.png", picture(1))
    return tmp_path / "in"


def test_pages_are_read_when_asked_for_and_paid_for_once(job, folder, oracle, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ROWS", 3)
    _, before = run_locally(job)
    assert [row["source"] for row in before] == ["c.png"]
    write(folder / "d.tif", tiff([pixels(1), pixels(2)]))
    with pytest.raises(ConfigError, match=r"input\.pages was None"):
        run_locally(job, {"input.pages": "each"})

    summary, rows = run_locally(job, {"input.pages": "each", "run.update": True})
    assert (summary.rows, summary.rows_failed, summary.requests_generated) == (10, 1, 5)
    rows = {row["row_id"]: row for row in rows}
    assert rows["c.png#0"]["caption"] == rows["d.tif#0/1"]["caption"] == before[0]["caption"]
    assert oracle.matches(rows["d.tif#0/2"]["caption"], 2)

    write(folder / "a.pdf", pdf([text("Cover"), "", text("One"), "", text("More"), "", text("Two")]))
    summary, _ = run_locally(job, {"input.pages": "each"})
    assert (summary.rows, summary.requests_generated) == (13, 1)


def test_prompts_get_the_text_layer(job, folder):
    job["tasks"] = {"caption": {"prompt": "Page {{ page }} of {{ pages }} says {{ page_text }}."}}
    _, rows = run_locally(job, {"input.pages": "each 2"})
    assert "Page 2 of 3 says Two." in rows[1]["caption"]


def test_the_pieces_of_long_files_go_in_waves_and_a_stopped_run_resumes(job, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ROWS", 2)
    write(tmp_path / "in/a.pdf", pdf([text(number % 5) for number in range(8)]))
    write_clip(tmp_path / "in/b.mp4", map(numbered, range(40)))
    job["media"] = {"video": {"frames": 2, "segment_seconds": 1}}
    settings = {"input.pages": "each", "run.wave_shards": 1}
    stopped, _ = run_locally(job, settings | {"run.max_requests": 4})
    resumed, rows = run_locally(job, settings)
    assert 0 < stopped.requests_generated == 9 - resumed.requests_generated <= 4
    assert [row["page"] or row["segment"] for row in rows] == [*range(1, 9), *range(1, 5)]
    answers = [row["caption"] for row in rows]
    assert answers[:3] == answers[5:8] and len(set(answers)) == 9


def test_a_page_is_drawn_at_each_tasks_own_size(job, tmp_path, monkeypatch):
    write(tmp_path / "in/a.pdf", pdf([text("Small print")]))
    job["model"] = {"name": str(write_checkpoint("qwen3_5", tmp_path / "model"))}
    job["tasks"] = {name: {"prompt": "?", "max_pixels": side * side * 2} for name, side in (("a", 64), ("b", 128))}
    sizes, draw = [], parts.PartedFile.draw
    monkeypatch.setattr(parts.PartedFile, "draw", lambda *given: sizes.append(given[2]) or draw(*given))
    summary, _ = run_locally(job, {"input.pages": "each"})
    assert (summary.rows_failed, sorted(sizes)) == (0, [(128, 64), (256, 128)])


def test_a_stock_engine_is_told_the_size_that_a_page_was_drawn_at(job):
    item = Item([MediaInfo("key", "image", 800, 400, "file#0;1;")], [], [pixels(0)])
    Preparer(ResolvedJob.resolve(load_job(job)), for_tower=False)(Parcel([item]))
    assert (item.infos[0].height, item.infos[0].width, 3) == item.media[0].shape == pixels(0).shape


def test_a_page_that_cannot_be_drawn_after_indexing_fails_alone_and_is_retried(job, folder, monkeypatch):
    draw = parts.PartedFile.draw

    def slow(file, info, size):
        if parts.part_of(info).address == (3,):
            raise RowError("too_slow", "it takes too long")
        return draw(file, info, size)

    job["input"]["pages"] = "each"
    with monkeypatch.context() as patch:
        patch.setattr(parts.PartedFile, "draw", slow)
        _, rows = run_locally(job)
    assert [row["error"] and row["error"]["code"] for row in rows[:4]] == [None, None, "too_slow", None]
    assert "page 3: it takes too long" in rows[2]["error"]["message"]
    summary, _ = run_locally(job)
    assert (summary.rows_failed, summary.requests_generated) == (1, 1)


def test_clips_are_answered_once_and_other_frames_need_an_update(job, tmp_path):
    clip = write_clip(tmp_path / "in/a.mp4", map(numbered, range(40)))
    write(tmp_path / "in/b.mov", clip.read_bytes())
    job |= {"media": {"video": {"frames": 2, "segment_seconds": 2}}, "tasks": {"a": {"prompt": "At {{ frame_times }}"}}}
    summary, rows = run_locally(job)
    assert (summary.rows, summary.requests_generated, summary.media_encoded) == (4, 2, 4)
    assert "[2.5, 3.5]" in rows[1]["a"] and len(json.loads(rows[1]["a"])["media"]) == 2
    assert run_locally(job)[0].requests_generated == 0
    with pytest.raises(ConfigError, match=r"media\.video\.frames was 2"):
        run_locally(job, {"media.video.frames": 3})


def test_peek_saves_pages_and_the_report_shows_them(job, folder, tmp_path, capsys):
    path = str(save_job(tmp_path, job | {"input": {"uri": str(folder), "pages": "each"}}))
    assert main(["peek", path, "--rows", "3", "--json", "--save-images", str(tmp_path / "saved")]) == 0
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    saved = [Image.open(tmp_path / f"saved/{row['media'][0]['key']}.png") for row in rows]
    assert [(page.size, np.min(page)) for page in saved] == [((800, 400), 0), ((800, 400), 255), ((800, 400), 0)]
    run_locally(path)
    assert main(["report", str(tmp_path / "out")]) == 0
    page = (tmp_path / "out/_report.html").read_text()
    assert page.count("data:image/webp") >= 5 and "could not be read" not in page


def test_peek_and_the_report_show_a_clips_frames(job, tmp_path, capsys):
    write_clip(tmp_path / "in/a.mp4", map(numbered, range(40)))
    path = str(save_job(tmp_path, job | {"media": {"video": {"frames": 2}}}))
    assert main(["peek", path, "--json", "--save-images", str(tmp_path / "saved")]) == 0
    saved = [Image.open(tmp_path / f"saved/{each['key']}.png") for each in json.loads(capsys.readouterr().out)["media"]]
    assert [number_of(np.asarray(frame)) for frame in saved] == [10, 30]
    run_locally(path)
    assert main(["report", str(tmp_path / "out")]) == 0
    assert (tmp_path / "out/_report.html").read_text().count("data:image/webp") >= 2


def test_a_document_on_the_web_is_fetched_once(folder, tmp_path):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    (folder / "a.pdf").rename(folder / "1234.5678")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        table = write(
            tmp_path / "a.jsonl", jsonl([{"pdf_url": f"http://127.0.0.1:{server.server_port}/1234.5678"}] * 2)
        )
        read = Read(table, staging=tmp_path / "staged", pages="each", allow_hosts=["127.0.0.1"])
        server.shutdown()
    assert read.column("page") == [1, 2, 3, 4] * 2
    assert [len(media) for media in read.fetch()] == [1] * 8
    assert asked == ["/1234.5678"]


@pytest.mark.s3
def test_a_long_document_in_a_bucket(folder, store, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ROWS", 3)
    storage.write_bytes(f"s3://{store.bucket}/scans/a.pdf", (folder / "a.pdf").read_bytes())
    read = Read(f"s3://{store.bucket}/scans/", pages="each")
    assert len(read.shards) == 2
    assert read.fetch() == Read(folder / "a.pdf", pages="each").fetch()


@pytest.mark.ray
@pytest.mark.long
def test_a_session_takes_documents_clips_and_its_own_pages(local_ray, cheap_model, tmp_path):
    settings = {"engine.backend": BACKEND, "input.pages": "each", "media.video.frames": 2}
    clip = write_clip(tmp_path / "a.mp4", map(numbered, range(40))).read_bytes()
    with pipeline.Session(model=str(cheap_model), set=settings) as session:
        first = session.ask([{"pdf": pdf([text("One"), text("Two"), text("One")])}], prompt="What is it?")
        again = session.ask(first, prompt="And now?")
        watched = session.ask([{"video": clip}], prompt="What happens?")
    assert watched.to_arrow().select(["frame_times", "error"]).to_pylist() == [{"frame_times": [1, 3], "error": None}]
    assert watched._repr_html_().count("data:image/webp") == 2
    assert first.to_arrow()["page"].to_pylist() == [1, 2, 3]
    assert first._repr_html_().count("data:image/webp") == 3
    assert [(len(each), each.summary.requests_generated) for each in (first, again)] == [(3, 2), (3, 2)]


@pytest.mark.ray
@pytest.mark.vllm
@pytest.mark.weights
@pytest.mark.long
def test_a_real_model_sees_what_changes_in_the_manuals_clip(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(EXAMPLE.search((ROOT / "docs/how-to/video.md").read_text())["text"], {})
    with av.open("clips/circle.mp4") as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    write_clip(tmp_path / "clips/reversed.mp4", frames[39::-1])
    finished = run_command("run", ROOT / "conf/video.yaml", "--set", "media.video.end=4")
    assert finished.returncode == 0, finished.stderr
    colours = [re.findall(r"\b(?:red|green|blue)\b", row["change"]) for row in read_output("out/video")]
    assert colours == [["red", "blue"], ["blue", "red"]]
