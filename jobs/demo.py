"""Caption a few photos, some of them repeated in other file formats, and print the answers.

The photos ship with scikit-image. The astronaut is NASA's and the rocket SpaceX's, both in the public domain;
the cat is by Stefan van der Walt and the coffee by Rachel Michetti, both CC0.
"""

from pathlib import Path

import pyarrow.parquet as pq
from PIL import Image
from skimage import data

import pipeline

PHOTOS = Path("out/demo/photos")
FILES = {
    "astronaut.png": data.astronaut,
    "astronaut-copy.bmp": data.astronaut,
    "cat.png": data.chelsea,
    "cat-copy.tiff": data.chelsea,
    "coffee.png": data.coffee,
    "rocket.png": data.rocket,
}


def main() -> None:
    PHOTOS.mkdir(parents=True, exist_ok=True)
    for name, photo in FILES.items():
        if not (PHOTOS / name).exists():
            Image.fromarray(photo()).save(PHOTOS / name)
    summary = pipeline.run(Path(__file__).parents[1] / "conf/demo.yaml")
    print(f"\n{summary}\n")
    if summary.failure:
        raise SystemExit(summary.failure)
    for row in pq.read_table(summary.output).to_pylist():
        print(f"{row['source']:20}{row['caption']}")


if __name__ == "__main__":
    main()
