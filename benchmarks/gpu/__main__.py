"""mmpipe beside offline vLLM, `vllm serve`, ray.data.llm and the card's limit, on distinct pictures.

Each result is printed as a line of JSON and added to a file. The comparisons at the end draw on the whole file, so
the sides can run in separate calls. Rates are pictures a second.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu import inputs, results
from benchmarks.gpu.processes import in_own_process
from benchmarks.gpu.trial import Line, Trial
from benchmarks.gpu.workloads import USUAL, WORKLOADS, default_rows
from benchmarks.loopback import keep_to_loopback
from pipeline.errors import ConfigError

SIDES = {
    "tower": "limit:tower",
    "language": "limit:language",
    "offline": "offline:run",
    "serve": "serve:run",
    "ray": "ray_llm:run",
    "mmpipe": "ours:run",
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--model", help="a hub id or a folder")
    weights.add_argument("--size", choices=inputs.SIZES, default="0.8B", help="random weights at a size of Qwen3.5")
    add = parser.add_argument
    add("--sides", nargs="*", choices=SIDES, default=list(SIDES), help="in order; tower and language make the limit")
    add("--workloads", nargs="+", type=_sized, default=list(map(_sized, USUAL)), metavar="NAME[=PICTURES]",
        help=f"of {', '.join(WORKLOADS)}")  # fmt: skip
    add("--keep", type=Path, help="a folder for weights, pictures, logs and results, which later calls reuse")
    add("--results", type=Path, help="the file of results, if not results.jsonl in that folder")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a key of mmpipe's job")
    add("--engine-args", type=json.loads, default={}, metavar="JSON", help="vLLM's arguments, for every side")
    add("--peer-args", type=json.loads, default={}, metavar="JSON", help="more of them, for every side but mmpipe")
    add("--seconds", type=float, default=20, help="of answers, after which a peer is sent no more pictures")
    add("--ray-rows", type=int, default=2000, help="requests a workload for ray.data.llm, which has no clock")
    add("--front-ends", type=int, default=max(2, len(os.sched_getaffinity(0)) * 3 // 4), help="a peer's processes")
    add("--timeout", type=float, default=900, help="seconds for each side, and for each of mmpipe's runs")
    return parser.parse_args()


def _sized(text: str) -> tuple[str, int | None]:
    name, _, count = text.partition("=")
    if name not in WORKLOADS or (count and int(count) < 16):
        raise argparse.ArgumentTypeError(f"{text} is not one of {', '.join(WORKLOADS)}, with 16 pictures or more")
    return name, int(count) if count else None


def visible_cards() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    names = subprocess.check_output(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], text=True).splitlines()
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return names if chosen is None else names[: len(list(filter(None, chosen.split(","))))]


def measure(flags: argparse.Namespace, keep: Path, file: Path) -> Iterator[Line]:
    def apart(name: str, function: str, *arguments: object) -> Iterator[Line]:
        log = keep / "logs" / f"{time.strftime('%m%d-%H%M%S')}-{name}.log"
        return in_own_process(f"benchmarks.gpu.{function}", arguments, log, flags.timeout)

    folder = keep / flags.size
    if not (flags.model or folder.exists()):
        for failure in apart("weights", "inputs:write_weights", flags.size, folder):
            sys.exit(json.dumps(failure))
    cards = visible_cards()
    trial = Trial(
        flags.model or str(folder), keep, len(cards), {}, flags.set, flags.engine_args, flags.peer_args,
        flags.seconds, flags.front_ends, flags.ray_rows,
    )  # fmt: skip
    rows = {name: count or default_rows(trial.family.hidden_size)[name] for name, count in flags.workloads}
    inputs.write_pictures(keep / "pictures", max(256, *rows.values()))
    conditions = {
        "model": flags.model or flags.size,
        "card": cards[0] if cards else "none",
        "engine_args": flags.engine_args,
        "preprocessing": trial.family.preprocessing,
    }
    for side in flags.sides:
        for part in [{name: count} for name, count in rows.items()] if side == "mmpipe" else [rows]:
            if side == "mmpipe":
                inputs.copy_pictures(keep / "pictures", max(part.values()), keep / "input")
                if len(cards) < 2:  # with more, the tower's lead takes no time from an engine
                    trial = replace(trial, tower_rate=results.tower_rate(file, conditions))
            for line in apart("-".join([side, *part]), SIDES[side], replace(trial, rows=part, started=time.time())):
                yield {"side": side} | line | conditions


def main() -> int:
    flags, failed = parse(), False
    keep_to_loopback()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the running side is ended too
    root = str(Path(__file__).resolve().parents[2])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as scratch:
        keep = (flags.keep or Path(scratch)).resolve()
        (keep / "logs").mkdir(parents=True, exist_ok=True)
        file = flags.results or keep / "results.jsonl"
        file.touch()
        for line in measure(flags, keep, file) if flags.sides else ():
            results.record(line, file)
            failed |= "error" in line
        for line in results.comparisons(file):
            print(json.dumps(line))
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ConfigError as error:
        sys.exit(str(error))
