"""Jobs that mark exact and near copies."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import pipeline
from benchmarks.photos import jpeg
from pipeline.errors import ConfigError
from pipeline.report import write_report
from tests.support.jobs import picture, read_output, stand_in_job, write_shard
from tests.support.local import run_locally


def saved(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def shrunk(number):
    image = Image.open(io.BytesIO(jpeg(number)))
    return saved(image.resize((image.width // 2, image.height // 2)), quality=60)


def write(path, images, **columns):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"image": pa.array(images, pa.binary()), **columns}), path)


def marks(rows):
    return [(row["representative"], row["copies"]) for row in rows]


@pytest.fixture
def bare(tmp_path):
    return {"input": {"uri": str(tmp_path / "in")}, "output": {"uri": str(tmp_path / "out")}}


def test_a_job_with_no_model_and_no_task_only_dedupes(tmp_path, bare):
    write(tmp_path / "in/a.parquet", [picture(1), picture(2), b"junk", None], copies=list("wxyz"))
    write(tmp_path / "in/b.parquet", [picture(1, "BMP"), None], copies=list("uv"))
    write(tmp_path / "in/empty.parquet", [])
    summary, rows = run_locally(bare)
    a = [f"a.parquet#{row}" for row in range(4)]
    assert marks(rows) == [(a[0], 2), (a[1], 1), (None, None), (a[3], 1), (a[0], 2), ("b.parquet#1", 1)]
    assert (rows[2]["error"]["code"], rows[0]["input_copies"]) == ("undecodable", "w")
    assert (summary.rows_failed, summary.media_unique, summary.engine, summary.failure) == (1, 2, None, None)
    assert a[1] in open(write_report(bare["output"]["uri"])).read()  # noqa: SIM115


def test_counts_follow_the_input_and_only_touched_files_are_written(tmp_path, bare):
    def written():
        return [path.stat().st_mtime_ns for path in sorted((tmp_path / "out").glob("*.parquet"))]

    write_shard(tmp_path / "in/a.parquet", [1])
    write_shard(tmp_path / "in/b.parquet", [2])
    run_locally(bare)
    before = written()
    write_shard(tmp_path / "in/c.parquet", [2])
    assert marks(run_locally(bare)[1]) == [("a.parquet#0", 1), ("b.parquet#0", 2), ("b.parquet#0", 2)]
    assert written()[0] == before[0]
    (tmp_path / "in/b.parquet").unlink()
    assert marks(run_locally(bare)[1]) == [("a.parquet#0", 1), ("c.parquet#0", 1)]
    assert pipeline.run(bare).seconds["start"] == 0


def test_near_copies_are_marked_only_on_request_and_flat_colours_never(tmp_path, bare):
    flat = [saved(Image.new("RGB", (64, 64), colour), "PNG") for colour in ("blue", "white", "#fefefe")]
    grey = saved(Image.open(io.BytesIO(jpeg(2))).convert("L"))
    write(tmp_path / "in/a.parquet", [jpeg(1), jpeg(2), shrunk(1), jpeg(5), grey, shrunk(1), *flat])
    assert [row["copies"] for row in run_locally(bare)[1]] == [1, 1, 2, 1, 1, 2, 1, 1, 1]
    with pytest.raises(ConfigError, match=r"dedupe\.near was None"):
        run_locally(bare, {"dedupe.near": "mark"})
    _, rows = run_locally(bare, {"dedupe.near": "mark", "run.update": True})
    assert [row["copies"] for row in rows] == [3, 1, 3, 1, 1, 3, 1, 1, 1]
    assert rows[5]["representative"] == "a.parquet#0"


def test_a_chain_of_small_steps_does_not_link_its_ends(tmp_path, bare):
    image = Image.open(io.BytesIO(jpeg(2)))
    steps = [saved(image.point(lambda level, shift=shift: 40 + level // 2 + shift), "PNG") for shift in (0, 8, 16)]
    write(tmp_path / "in/a.parquet", steps)
    _, rows = run_locally(bare, {"dedupe.near": "mark"})
    assert marks(rows) == [("a.parquet#0", 2), ("a.parquet#0", 2), ("a.parquet#2", 1)]


@pytest.fixture
def reusing(tmp_path, cheap_model):
    write(tmp_path / "in/a.parquet", [jpeg(1), jpeg(2)], title=["x", "y"])
    write(tmp_path / "in/b.parquet", [shrunk(1), shrunk(2), jpeg(3)], title=["x", "other", "z"])
    tasks = {"caption": {"prompt": "Describe it."}, "titled": {"prompt": "Is it {{ title }}?"}}
    return stand_in_job(tmp_path, cheap_model, tasks=tasks, dedupe={"near": "reuse"})


def check_reuse(summary, rows):
    assert summary.requests_generated == summary.requests_unique == 7
    assert [row["caption_info"]["reused_from"] for row in rows] == [None, None, "a.parquet#0", "a.parquet#1", None]
    assert [row["titled_info"]["reused_from"] for row in rows] == [None, None, "a.parquet#0", None, None]
    assert [row["caption"] for row in rows[2:4]] == [row["caption"] for row in rows[:2]]
    assert "other" in json.loads(rows[3]["titled"])["prompt"]


def test_a_near_copy_reuses_only_the_answers_to_its_own_questions(tmp_path, reusing):
    check_reuse(*run_locally(reusing))
    (tmp_path / "in/a.parquet").unlink()
    summary, rows = run_locally(reusing)
    assert summary.requests_generated == 3 and not any(row["caption_info"]["reused_from"] for row in rows)


def test_marking_reuses_nothing(reusing):
    summary, rows = run_locally(reusing, {"dedupe.near": "mark"})
    assert summary.requests_generated == 10 and rows[2]["representative"] == "a.parquet#0"


@pytest.mark.ray
def test_the_shuffles_give_the_same_clusters(tmp_path, reusing):
    summary = pipeline.run(reusing, set={"run.partition_rows": 7})
    check_reuse(summary, read_output(tmp_path / "out"))
