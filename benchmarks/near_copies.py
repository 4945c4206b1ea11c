"""Precision and recall of dedupe.near on resized and recompressed photos: python -m benchmarks.near_copies [--json]

An original is a crop of one of scikit-image's photos, and no two of a photo's crops overlap by more than half. So
the pictures that must stay apart share their subject, light and camera.
"""

import argparse
import io
import json
import random
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from skimage import data

import pipeline
from benchmarks.loopback import keep_to_loopback

PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins", "moon", "brick", "grass", "gravel", "retina")
SIDE, STEP = 256, 128
# The scale, the format and its quality.
COPIES = {
    "JPEG 90": (1, "JPEG", 90),
    "JPEG 30": (1, "JPEG", 30),
    "WebP 60": (1, "WEBP", 60),
    "double size, JPEG 75": (2, "JPEG", 75),
    "half size, JPEG 75": (0.5, "JPEG", 75),
    "half size, JPEG 30": (0.5, "JPEG", 30),
    "quarter size, JPEG 75": (0.25, "JPEG", 75),
}


def originals() -> Iterator[Image.Image]:
    for name in PHOTOS:
        photo = Image.fromarray(getattr(data, name)()).convert("RGB")
        photo.thumbnail((768, 768))
        for left, top in product(*(range(0, side - SIDE + 1, STEP) for side in photo.size)):
            yield photo.crop((left, top, left + SIDE, top + SIDE))


def saved(image: Image.Image, scale: float, format: str, quality: int) -> bytes:
    file = io.BytesIO()
    image.resize((round(SIDE * scale),) * 2, Image.Resampling.LANCZOS).save(file, format, quality=quality)
    return file.getvalue()


def pairs(counts: Counter[Any]) -> int:
    return sum(count * (count - 1) // 2 for count in counts.values())


def score(rows: list[dict[str, Any]]) -> dict[str, Any]:
    right = pairs(Counter((row["representative"], row["original"]) for row in rows))
    cluster = {row["original"]: row["representative"] for row in rows if row["kind"] == "original"}
    found = Counter(row["kind"] for row in rows if row["representative"] == cluster[row["original"]])
    return {
        "precision": right / pairs(Counter(row["representative"] for row in rows)),
        "recall": right / pairs(Counter(row["original"] for row in rows)),
        "with_their_original": {kind: found[kind] / len(cluster) for kind in COPIES},
    }


def main() -> None:
    keep_to_loopback()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--distances", type=int, nargs="+", default=[10, 20, 40])
    parser.add_argument("--json", action="store_true")
    settings = parser.parse_args()
    rows = [
        {"original": number, "kind": kind, "image": saved(image, *how)}
        for number, image in enumerate(originals())
        for kind, how in ({"original": (1, "PNG", 100)} | COPIES).items()
    ]
    random.Random(0).shuffle(rows)
    with tempfile.TemporaryDirectory() as scratch:
        pq.write_table(pa.Table.from_pylist(rows), source := Path(scratch, "in.parquet"))
        for distance in settings.distances:
            out = Path(scratch, str(distance))
            pipeline.run({"dedupe": {"near": "mark", "near_distance": distance}}, input=source, output=out)
            result = {"distance": distance, "pictures": len(rows)} | score(pq.read_table(out).to_pylist())
            line = "distance {distance}: precision {precision:.3f}, recall {recall:.3f} over {pictures} pictures"
            print(json.dumps(result) if settings.json else line.format_map(result), flush=True)


if __name__ == "__main__":
    main()
