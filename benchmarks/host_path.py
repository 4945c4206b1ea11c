"""What the host's cores spend on one of Inkling's pictures and clips before its tower: python -m benchmarks.host_path

Each is decoded, prepared and packed for the encoder as in a job, on one core. The inputs are those of
`benchmarks.encoder_pass`. Prints a line of JSON for each kind, with the bytes that then have to be moved. Pictures are
also enlarged with Pillow, as the stock processor does it and as mmpipe does where torch has no Lanczos filter.
"""

import json
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

from benchmarks.encoder_pass import INKLING, clips
from benchmarks.photos import jpegs
from pipeline.config.media import MediaConfig
from pipeline.config.model import ModelConfig
from pipeline.media import decode, identify
from pipeline.models import open_family, pixels
from pipeline.models.base import Family
from pipeline.stages.parcels import pack
from tests.support.checkpoints import write_checkpoint

ITEMS = 300
WARM_UP = 10


def measure(family: Family, files: Iterable[bytes]) -> dict[str, float]:
    config, total = MediaConfig(), Counter[str]()
    for number, data in enumerate(files):
        if number == WARM_UP:
            total.clear()
        info = identify(data, config, by="bytes")
        started = time.process_time()
        media = decode(data, info.kind, config)
        decoded = time.process_time()
        prepared = family.prepare(media, info)
        pack(prepared)
        total.update(
            decode_ms=(decoded - started) * 1000,
            prepare_ms=(time.process_time() - decoded) * 1000,
            prepared_mib=prepared.data.nbytes / 2**20,
            embedding_mib=prepared.rows * INKLING["text"]["hidden_size"] * 2 / 2**20,
        )
    means = {name: round(value / ITEMS, 2) for name, value in total.items()}
    return {"items_per_core_second": round(1000 / (means["decode_ms"] + means["prepare_ms"]))} | means


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        family = open_family(ModelConfig(str(write_checkpoint("inkling", Path(folder)))))
        for kind, make in (("image", jpegs), ("audio", clips)):
            print(json.dumps({"kind": kind} | measure(family, make(WARM_UP + ITEMS))))
        with mock.patch.object(pixels, "resize", pixels.resize_with_pillow):
            print(json.dumps({"kind": "image, with Pillow"} | measure(family, jpegs(WARM_UP + ITEMS))))


if __name__ == "__main__":
    main()
