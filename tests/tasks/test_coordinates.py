"""Boxes and points, from each convention to each row's own pixels."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image, ImageOps

from pipeline.config.jobfile import load_job
from pipeline.errors import ConfigError
from pipeline.planning.resolved import ResolvedJob
from pipeline.records import Completion
from pipeline.tasks.schema import SchemaTask
from tests.engines.support import photo
from tests.support import by_rule
from tests.support.checkpoints import write_checkpoint
from tests.support.jobs import stand_in_job
from tests.support.local import run_locally

BOX = {"items": {"type": "integer"}, "minItems": 4, "maxItems": 4}
POINT = {"prefixItems": [{"type": "number"}] * 2, "minItems": 2}
THING = {"properties": {"label": {"type": "string"}, "box": {"anyOf": [BOX, {"type": "null"}]}, "tip": POINT}}
THINGS = {"properties": {"things": {"items": THING}, "count": {"type": "integer"}}}
MARK = (30, 10, 70, 30)  # of the picture that `marked` gives, which is 200 by 80


def marked(orientation=1):
    """A PNG that shows the same upright picture whatever its orientation."""
    upright = Image.new("RGB", (200, 80))
    upright.paste("white", MARK)
    upright.getexif()[ExifTags.Base.Orientation] = {6: 8, 8: 6}.get(orientation, orientation)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encoded(ImageOps.exif_transpose(upright), exif=exif)


def encoded(image, **options):
    file = io.BytesIO()
    image.save(file, "PNG", **options)
    return file.getvalue()


def saying(answer, schema, **coordinates):
    return {"prompt": f"Say {json.dumps(answer)}.", "schema": schema, "coordinates": coordinates}


@pytest.fixture
def job(tmp_path, cheap_model):
    def job(images, model=cheap_model, backend=by_rule.BACKEND, **sections):
        (tmp_path / "in").mkdir()
        pq.write_table(pa.table({"image": images}), tmp_path / "in/a.parquet")
        return stand_in_job(tmp_path, model, **sections) | {
            "engine": {"backend": backend, "args": {"log": str(tmp_path / "seen")}}
        }

    return job


@pytest.mark.slow
def test_copies_share_an_answer_and_each_gets_it_in_its_own_pixels(job):
    files = [marked(orientation) for orientation in range(1, 9)]
    tasks = {
        "upright": saying([150, 125, 350, 375], BOX, boxes=".", units="0-1000"),
        "stored": saying([150, 125, 350, 375], BOX, boxes=".", units="0-1000", frame="stored"),
        "turned": saying([375, 350, 125, 150], BOX, boxes=".", units="0-1000", frame="stored", order="yx"),
    }
    summary, rows = run_locally(job(files, tasks=tasks, media={"measure": True}))
    assert (summary.media_unique, summary.requests_generated) == (1, 2)
    for file, row in zip(files, rows, strict=True):
        assert row["upright"] == list(MARK)
        assert row["stored"] == row["turned"] == list(Image.open(io.BytesIO(file)).getbbox())
        assert row["stored_info"]["text"] == "[150, 125, 350, 375]"
    assert len({tuple(row["stored"]) for row in rows}) == 8


@pytest.mark.slow
def test_paths_pass_through_lists_and_nulls_and_a_new_convention_asks_nothing_again(job):
    answer = {"things": [{"label": "a", "box": [10, 25, 50, 150], "tip": [1, 0.5]}, {"box": None}], "count": 2}
    find = saying(answer, THINGS)
    plain = job([marked()], tasks={"find": find | {"coordinates": None}})
    assert run_locally(plain)[1][0]["find"]["things"][0]["box"] == [10, 25, 50, 150]

    fields = {"boxes": ["things.box", "things.box"], "points": "things.tip"}
    with pytest.raises(ConfigError, match="coordinates was None"):
        run_locally(plain, {"tasks.find.coordinates": fields | {"units": "0-100"}})
    for units, box, tip in [("0-100", [20, 20, 100, 120], [2, 0.4]), ("0-1", [2000, 2000, 10000, 12000], [200, 40])]:
        summary, [row] = run_locally(plain, {"tasks.find.coordinates": fields | {"units": units}, "run.update": True})
        things = [{"label": "a", "box": box, "tip": tip}, {"label": None, "box": None, "tip": None}]
        assert (summary.requests_generated, row["find"]) == (0, {"things": things, "count": 2})


@pytest.mark.slow
def test_later_tasks_samples_and_rows_without_one_picture(job):
    find = saying([[0.5, 0.5]], {"items": POINT}, points=".", units="0-1") | {"n": 2, "temperature": 1}
    tasks = {"find": find, "next": {"prompt": "Say {{ tasks.find[1][0] }}."}}
    _, rows = run_locally(job([[marked()], [marked(), marked()], []], tasks=tasks))
    assert (rows[0]["find"], rows[0]["next"]) == ([[[100, 40]]] * 2, "[100.0, 40.0]")
    assert [row["find_info"]["error"]["code"] for row in rows[1:]] == ["unsupported_media", "no_media"]


class Centre(by_rule.ByRule):
    """Points at the middle of the picture as Qwen takes it, in patches of 16 pixels."""

    async def generate(self, prompt, sampling):
        rows, columns = self.family.layout(prompt.media[0].info).grid[-2:]
        return Completion(json.dumps([columns * 8, rows * 8]), (0,), "stop", 1)


@pytest.mark.slow
def test_resized_pixels_follow_each_tasks_own_model_and_near_copies_their_own_size(job, tmp_path):
    sizes = [(451, 300), (902, 600), (225, 150)]
    images = [encoded(Image.fromarray(photo("chelsea", size))) for size in sizes]
    centre = saying(0, POINT, points=".", units="input")
    model = {"name": str(write_checkpoint("qwen3_5", tmp_path / "qwen"))}
    tasks = {"large": centre | {"model": model}, "small": centre | {"model": model, "max_pixels": 70_000}}
    _, rows = run_locally(job(images, backend=f"{__name__}:Centre", tasks=tasks, dedupe={"near": "reuse"}))
    for size, row in zip(sizes, rows, strict=True):
        assert row["large"] == row["small"] == [size[0] / 2, size[1] / 2]
    assert rows[0]["large_info"]["text"] != rows[0]["small_info"]["text"]
    assert [bool(rows[1][f"{name}_info"]["reused_from"]) for name in tasks] == [False, True]


@pytest.mark.parametrize(
    ("schema", "coordinates", "message"),
    [
        (None, {"boxes": "."}, "needs a schema"),
        (THINGS, {}, "must name its boxes"),
        (THINGS, {"boxes": "things.bbox"}, "'things.bbox', which is not in"),
        (THINGS, {"boxes": "things"}, "must be an array of numbers with 4"),
        (THINGS, {"boxes": "things.tip"}, "must be an array of numbers with 4"),
        (THINGS, {"points": "count"}, "must be an array of numbers with 2"),
        (BOX | {"maxItems": 5}, {"boxes": "."}, "must be an array of numbers with 4"),
        (BOX | {"items": {"type": ["integer", "null"]}}, {"boxes": "."}, "must be an array of numbers with 4"),
        (BOX, {"boxes": ".", "units": "pixels"}, "one of 0-1, 0-100, 0-1000, input"),
        (BOX, {"boxes": ".", "frame": "stored"}, "set media.measure to true"),
    ],
)
def test_what_cannot_be_mapped_is_refused(job, schema, coordinates, message):
    with pytest.raises(ConfigError, match=message):
        loaded = load_job(job([], tasks={"a": saying(0, schema, **{"units": "0-1"} | coordinates)}))
        SchemaTask.check("a", loaded.tasks["a"])
        ResolvedJob.resolve(loaded)
