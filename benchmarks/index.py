"""Indexing beside a bare Pillow decode-and-hash loop, and a worker's memory on a huge shard. Exits 1 on a miss.

python -m benchmarks.index [--json] [--images 400] [--rounds 7] [--shard-mib 2048]
"""

import argparse
import base64
import hashlib
import io
import json
import multiprocessing
import resource
import statistics
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from pipeline.config.jobfile import load_job
from pipeline.planning.resolved import ResolvedJob
from pipeline.records import MediaInfo
from pipeline.sources import discover
from pipeline.stages.index import Indexer
from pipeline.stages.scan import fetch_media, scan_shard
from pipeline.state.folder import StateFolder

LEAST_SHARE = 0.8  # of the bare loop's rate
MOST_MEMORY = 10**9  # bytes
NOISE_SIDE = 300  # pixels: a 264 KiB picture, about the size of a photo on the web


def write_parquet(path: Path, images: Iterable[bytes]) -> None:
    """One row group of nested bytes, with the writer's defaults: the hardest ordinary case."""
    cells = [{"bytes": data, "path": f"{at}.jpg"} for at, data in enumerate(images)]
    chunks = [pa.array(cells[start : start + 4096]) for start in range(0, len(cells), 4096)]
    pq.write_table(pa.table({"image": pa.chunked_array(chunks)}), path)


def write_tar(path: Path, images: Iterable[bytes]) -> None:
    with tarfile.open(path, "w") as archive:
        for at, data in enumerate(images):
            for name, content in ((f"{at}.jpg", data), (f"{at}.txt", b"A caption.")):
                header = tarfile.TarInfo(name)
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))


def write_jsonl(path: Path, images: Iterable[bytes]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps({"image": base64.b64encode(data).decode()}) + "\n" for data in images)


def write_folder(path: Path, images: Iterable[bytes]) -> None:
    path.mkdir()
    for at, data in enumerate(images):
        (path / f"{at}.jpg").write_bytes(data)


WRITERS = {"parquet": write_parquet, "tar": write_tar, "jsonl": write_jsonl, "folder": write_folder}


def bare_loop(images: list[bytes]) -> int:
    """The bytes are in memory already, and nothing is converted or written."""
    return len({hashlib.sha256(Image.open(io.BytesIO(data)).tobytes()).digest() for data in images})


def index(resolved: ResolvedJob, scratch: Path) -> int:
    """All of the stage: list, read, decode, hash, tokenize the prompts, and write both tables."""
    indexer = Indexer(resolved, StateFolder(tempfile.mkdtemp(dir=scratch)))
    parts = [indexer(shard)[1] for shard in discover(resolved.job.input)]
    return sum(part.rows - part.rows_failed for part in parts if not isinstance(part, Exception))


def measure_speed(scratch: Path, count: int, rounds: int) -> dict[str, dict[str, float]]:
    from benchmarks.photos import jpeg
    from tests.support.checkpoints import write_checkpoint

    images = [jpeg(number) for number in range(count)]
    model = write_checkpoint("smolvlm", scratch / "model", cheap=True)
    cases: dict[str, Callable[[], int]] = {"bare Pillow": partial(bare_loop, images)}
    for name, write in WRITERS.items():
        write(scratch / f"photos.{name}", images)
    for name, by in [*((name, "pixels") for name in WRITERS), ("parquet", "bytes")]:
        settings = {"input.uri": scratch / f"photos.{name}", "model.name": model, "dedupe.by": by}
        resolved = ResolvedJob.resolve(load_job(None, settings | {"tasks.caption.prompt": "Describe the photo."}))
        cases[f"{name}, by {by}"] = partial(index, resolved, scratch)

    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds + 1):  # the first is a warm-up
        for name, case in cases.items():
            start = time.process_time()
            if (done := case()) != count:
                raise RuntimeError(f"{name} gave {done} good rows of {count}")
            seconds[name].append(time.process_time() - start)
    bare = seconds["bare Pillow"][1:]
    return {
        name: {
            "images_per_cpu_second": round(count / statistics.median(taken[1:])),
            "share_of_bare": round(statistics.median(a / b for a, b in zip(bare, taken[1:], strict=True)), 2),
        }
        for name, taken in seconds.items()
    }


def noise(total_bytes: int) -> Iterator[bytes]:
    """Distinct pictures that no codec can shrink."""
    random = np.random.default_rng(0)
    while total_bytes > 0:
        file = io.BytesIO()
        Image.frombytes("RGB", (NOISE_SIDE, NOISE_SIDE), random.bytes(3 * NOISE_SIDE**2)).save(file, "BMP")
        total_bytes -= file.tell()
        yield file.getvalue()


def write_noise(name: str, path: Path, mib: int) -> None:
    WRITERS[name](path, noise(int((mib << 20) * (0.75 if name == "jsonl" else 1))))


def read_whole(path: Path) -> dict[str, int]:
    """Both of a run's passes over the file, in a process that does nothing else."""
    job = load_job({"input": {"uri": path}})
    rows = 0
    for shard in discover(job.input):
        scanned = scan_shard(shard, job).table.select(["place", "media"]).to_pylist()
        wanted = {row["place"]: [MediaInfo(**media) for media in row["media"]] for row in scanned}
        for place, contents in fetch_media(shard, job, wanted, None):
            if not contents or not isinstance(contents, list):
                raise RuntimeError(f"{shard.name} lost the row at {place}")
            rows += 1
    return {"file_bytes": path.stat().st_size, "rows": rows, "peak_bytes": peak_memory()}


def peak_memory() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's own ru_maxrss starts from the parent's.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def measure_memory(scratch: Path, mib: int) -> dict[str, dict[str, int]]:
    results = {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for name in ("parquet", "tar", "jsonl"):
            path = scratch / f"huge.{name}"
            fresh.submit(write_noise, name, path, mib).result()
            results[name] = fresh.submit(read_whole, path).result()
            path.unlink()
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--images", type=int, default=400, help="0 skips the speed test")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--shard-mib", type=int, default=2048, help="0 skips the memory test")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        speed = measure_speed(Path(scratch), options.images, options.rounds) if options.images else {}
        memory = measure_memory(Path(scratch), options.shard_mib) if options.shard_mib else {}
    missed = [f"speed of {name}" for name, case in speed.items() if case["share_of_bare"] < LEAST_SHARE]
    missed += [f"memory of {name}" for name, case in memory.items() if case["peak_bytes"] >= MOST_MEMORY]
    if options.json:
        print(json.dumps({"speed": speed, "memory": memory, "missed": missed}, indent=2))
    else:
        for name, case in speed.items():
            print(f"{name:20}{case['images_per_cpu_second']:7,} images a CPU second{case['share_of_bare']:7.2f} x bare")
        for name, used in memory.items():
            print(f"{name:20}{used['file_bytes'] / 1e9:7.2f} GB read in {used['peak_bytes'] / 1e6:,.0f} MB")
        print(f"Missed: {', '.join(missed)}." if missed else "Every target was met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
