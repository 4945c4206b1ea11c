"""A whole job under Ray with a GPU encoder pool: python -m benchmarks.gpu_job [--rows N]

SmolVLM-256M's shapes with random weights, on the transformers engine, with 30% of the rows repeated. It prints
the run's summary as JSON, and fails unless each picture was encoded once and its copies share an answer.
"""

import argparse
import json
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import pipeline
from benchmarks.loopback import keep_to_loopback
from benchmarks.photos import jpeg
from benchmarks.tower_checkpoint import write_smolvlm

SHARD_ROWS = 250


def write_input(folder: Path, numbers: list[int]) -> None:
    folder.mkdir()
    with ProcessPoolExecutor() as pool:
        images = list(pool.map(jpeg, numbers, chunksize=64))
    table = pa.table({"number": numbers, "image": images})
    for start in range(0, len(table), SHARD_ROWS):
        pq.write_table(table.slice(start, SHARD_ROWS), folder / f"{start:07}.parquet")


def main() -> None:
    keep_to_loopback()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3000)
    rows = parser.parse_args().rows
    distinct, chooser = round(0.7 * rows), random.Random(0)
    numbers = [*range(distinct), *chooser.choices(range(distinct), k=rows - distinct)]
    chooser.shuffle(numbers)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_input(folder / "in", numbers)
        job = {
            "model": {"name": write_smolvlm(folder / "model"), "max_tiles": 1},
            "engine": {"backend": "transformers"},
            "tasks": {"caption": {"prompt": "Describe this photo.", "max_tokens": 8}},
        }
        try:
            summary = pipeline.run(job, input=folder / "in", output=folder / "out")
        except Exception:
            print((folder / "out/_run.log").read_text()[-6000:])
            raise
        output = pq.read_table(folder / "out", columns=["number", "caption"]).drop_null()
    pairs = output.group_by(["number", "caption"]).aggregate([])
    print(json.dumps(summary.as_dict() | {"distinct_answers": len(output["caption"].unique())}))
    if {summary.media_encoded, summary.requests_generated, len(pairs)} != {distinct} or len(output) != rows:
        raise SystemExit("The counts are wrong.")


if __name__ == "__main__":
    main()
