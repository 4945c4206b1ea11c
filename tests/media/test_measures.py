"""`media.measure`: what a scan says of each picture and clip."""

import io

import numpy as np
import pytest
import soundfile
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter
from skimage import data

from pipeline.media.image.quality import scores
from pipeline.stages.scan import rescan_rows
from tests.sources.helpers import Read, encode, jsonl, pixels, png, write

MEASURE = {"media.measure": True}


@pytest.mark.parametrize("by", ["pixels", "bytes"])
def test_each_picture_and_clip_is_measured_under_its_usual_key(tmp_path, by):
    exif = Image.Exif()
    exif[274] = 6
    sound = io.BytesIO()
    soundfile.write(sound, np.zeros(800), 16_000, format="FLAC")
    files = {
        "a.jpg": encode(pixels(0, 40, 30), "JPEG", exif=exif),
        "b.jpg": encode(Image.new("RGB", (1, 1), "blue")),
        "c.flac": sound.getvalue(),
        "d.tif": encode(pixels(0, 40, 30), "TIFF", exif=exif),
        "e.png": b"broken",
    }
    for name, content in files.items():
        write(tmp_path / name, content)
    plain, read = Read(tmp_path, {"dedupe.by": by}), Read(tmp_path, MEASURE | {"dedupe.by": by})
    assert read.scans[0].table.drop_columns("media_info").equals(plain.scans[0].table)
    (turned,), (flat,), (clip,), (tiff,), broken = (row["media_info"] for row in read.rows)
    assert [(each["width"], each["height"], each["format"], each["orientation"]) for each in (turned, flat, tiff)] == [
        (30, 40, "jpeg", 6),
        (1, 1, "png", 1),
        (30, 40, "tiff", 1),
    ]
    assert (flat["bytes"], flat["sharpness"], flat["blankness"]) == (len(files["b.jpg"]), 0, 1)
    assert clip == dict.fromkeys(flat) | {"format": "flac", "bytes": len(files["c.flac"])}
    assert broken == []


def test_a_retried_row_is_measured(tmp_path):
    read = Read(write(tmp_path / "rows.jsonl", jsonl([{"image": "late.png"}])), MEASURE)
    write(tmp_path / "late.png", png(0))
    table = rescan_rows(read.shards[0], read.job, read.scans[0].table, [0], None)
    assert table["media_info"][0][0]["width"].as_py() == 8


@pytest.mark.slow
def test_scores_follow_blur_and_not_size_or_contrast():
    photo = Image.fromarray(data.astronaut())
    sharp, blank = scores(photo)
    assert scores(photo.filter(ImageFilter.GaussianBlur(2)))[0] < 0.2 < 0.4 < sharp and blank < 0.1
    for same in (np.asarray(photo.resize((2500, 2500), Image.Resampling.LANCZOS)), photo.resize((256, 256))):
        assert scores(same) == pytest.approx((sharp, blank), abs=0.15)
    assert scores(ImageEnhance.Contrast(photo).enhance(0.5))[0] == pytest.approx(sharp, abs=0.05)


def test_a_noisy_empty_page_is_blanker_than_one_with_a_line():
    page = Image.fromarray(np.random.default_rng(0).normal(235, 3, (600, 450, 3)).astype(np.uint8))
    assert scores(page)[1] > 0.999
    ImageDraw.Draw(page).text((40, 40), "This page is not quite blank", "black", font_size=20)
    assert 0.98 < scores(page)[1] < 0.998
