"""Whole jobs beside plain offline vLLM and ray.data.llm: python -m benchmarks.end_to_end [--rows N] [--json]

Each side runs in its own process on the same Parquet files, with the same cores, precision, tiling and number of
answer tokens. A side's start-up is its wall time on a one-row job; its rate counts the rest of the time.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.loopback import keep_to_loopback
from benchmarks.photos import jpeg
from benchmarks.sides import SIDES, Trial
from pipeline.config.model import ModelConfig
from pipeline.models import open_family

QUESTIONS = (
    "Describe this photo in detail.",
    "List the objects in this photo and say where each one is.",
    "Describe the colours and the light in this photo in detail.",
    "Write a long caption for this photo.",
    "Explain at length what is happening in this photo.",
)
WORKLOADS = ("distinct", "repeats", "questions", "nightly")
Pairs = list[tuple[int, str]]


def workload_rows(name: str, rows: int) -> Pairs:
    """A picture's number and a question for each row, shuffled."""
    chooser = random.Random(0)
    if name == "repeats":
        distinct = round(0.7 * rows)
        numbers = [*range(distinct), *chooser.choices(range(distinct), k=rows - distinct)]
        pairs = [(number, QUESTIONS[0]) for number in numbers]
    elif name == "questions":
        pairs = [(row // len(QUESTIONS), QUESTIONS[row % len(QUESTIONS)]) for row in range(rows)]
    else:
        pairs = [(row, QUESTIONS[0]) for row in range(rows)]
    chooser.shuffle(pairs)
    return pairs


def write_rows(path: Path, pairs: Pairs) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    table = {"image": [jpeg(number) for number, _ in pairs], "prompt": [question for _, question in pairs]}
    pq.write_table(pa.table(table), path)


class Benchmark:
    """Each finished run is recorded in the scratch folder, and not run again."""

    def __init__(self, settings: argparse.Namespace, scratch: Path) -> None:
        self.settings = settings
        sizes = settings.model, settings.rows, settings.max_tiles, settings.max_tokens, settings.tensor_parallel
        self.scratch = scratch / quote(" ".join(map(str, sizes)), safe="")
        self.new_rows = settings.rows // 10  # of the nightly rerun
        self.sides = ["mmpipe", *settings.peers]
        one_row = {0: [(10**6, QUESTIONS[0])]}
        self.timed("mmpipe", "warm-up", one_row, 0)  # no side pays for reading the libraries from disk
        self.startup = {side: self.timed(side, "start-up", one_row, 0)["seconds"] for side in self.sides}

    def timed(self, side: str, name: str, shards: dict[int, Pairs], cached: int, after: str = "") -> dict[str, Any]:
        """Run a side on these shards, written over a copy of the run that `after` names."""
        folder = self.scratch / f"{name}-{side}-{cached}"
        record = folder / "run.json"
        if not record.exists():
            shutil.rmtree(folder, ignore_errors=True)
            if after:
                earlier = self.scratch / f"{after}-{side}-{cached}"
                shutil.copytree(earlier, folder, ignore=shutil.ignore_patterns(record.name))
            for number, pairs in shards.items():
                write_rows(folder / f"in/{after or name}-{number}.parquet", pairs)
            command = [sys.executable, "-m", "benchmarks.end_to_end", *sys.argv[1:], "--one", side, folder, str(cached)]
            started = time.perf_counter()
            result = subprocess.run(command, capture_output=True, text=True)
            seconds = time.perf_counter() - started
            (folder / "log.txt").write_text(result.stdout + result.stderr)
            if result.returncode:
                raise SystemExit(f"{side} failed:\n{result.stdout[-3000:]}{result.stderr[-5000:]}")
            answers = json.loads((folder / "answers.json").read_text())
            record.write_text(json.dumps({"seconds": seconds, "answers": answers}))
        return json.loads(record.read_text())

    def run(self, name: str) -> dict[str, Any]:
        rows = self.settings.rows
        pairs, new = workload_rows(name, rows), self.new_rows
        images = len({number for number, _ in pairs})
        cached = 0 if self.settings.default_caches else max(1, images // 10)
        if name == "nightly":  # a peer has no memory of last night, so it takes as long again
            last_night, tonight = self.run("distinct"), {1: [(rows + row, QUESTIONS[0]) for row in range(new)]}
            return last_night | {"mmpipe": self.timed("mmpipe", name, tonight, cached, after="distinct")}
        sides = [side for side in self.sides if side != "vllm_by_hand" or images < rows]
        return {side: self.timed(side, name, {0: pairs[:-new], 1: pairs[-new:]}, cached) for side in sides}

    def measure(self, name: str) -> dict[str, Any]:
        runs = self.run(name)
        rates = {side: (self.settings.rows - 1) / (run["seconds"] - self.startup[side]) for side, run in runs.items()}
        shared = self.settings.rows - (self.new_rows if name == "nightly" else 0)  # peers saw last night's
        ours = runs["mmpipe"]["answers"]
        return {
            side: {
                "seconds": round(run["seconds"], 1),
                "startup_seconds": round(self.startup[side], 1),
                "rows_per_second": round(rates[side], 3),
                "rate_ratio": round(rates["mmpipe"] / rates[side], 2),
                "wall_ratio": round(run["seconds"] / runs["mmpipe"]["seconds"], 2),
                "answer_tokens": sum(tokens for _, tokens in run["answers"]),
                "equal_answers": sum([a == b for a, b in zip(run["answers"], ours, strict=True)][:shared]),
                "compared_answers": shared,
            }
            for side, run in runs.items()
        }


def main() -> None:
    keep_to_loopback()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--peers", nargs="+", choices=list(SIDES)[1:], default=list(SIDES)[1:])
    parser.add_argument("--default-caches", action="store_true", help="otherwise each holds a tenth of the images")
    parser.add_argument("--max-tiles", type=int, default=1, help="0 leaves the model's own sizing")
    parser.add_argument("--max-tokens", type=int, default=16)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a folder for the runs, so that a stopped benchmark can go on")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.one:
        side, folder, cached = settings.one
        sizes = settings.max_tiles or None, settings.max_tokens, settings.tensor_parallel, int(cached)
        Path(folder, "answers.json").write_text(json.dumps(SIDES[side](Trial(Path(folder), settings.model, *sizes))))
        return

    open_family(ModelConfig(settings.model)).checkpoint.folder()  # no side pays for the download
    line = "{seconds:6.0f} s, {startup_seconds:3.0f} of them start-up, {rows_per_second:7.2f} rows/s; mmpipe has "
    line += (
        "{rate_ratio:.2f}x the rate, {wall_ratio:.2f}x by wall time; {equal_answers}/{compared_answers} answers equal"
    )
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(settings, settings.keep or Path(scratch))
        for name in settings.workloads:
            for side, result in benchmark.measure(name).items():
                record = json.dumps({"workload": name, "side": side} | result)
                print(record if settings.json else f"{name:10}{side:13}{line.format_map(result)}", flush=True)


if __name__ == "__main__":
    main()
