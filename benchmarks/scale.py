"""How time and the driver's memory grow with rows: python -m benchmarks.scale [--rows 100000 1000000] [--json]

The engine is a stand-in and the tower is tiny, so what is timed is mmpipe's own work on small distinct pictures.
The `hot` input has one picture in every second row.
"""

import argparse
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.loopback import keep_to_loopback
from tests.support.checkpoints import write_checkpoint
from tests.support.stand_in import BACKEND

SHARD_ROWS = 25_000
SIDE = 32


def write_input(folder: Path, rows: int, hot: bool, shard_rows: int = SHARD_ROWS, first: int = 0) -> None:
    file = io.BytesIO()
    Image.new("RGB", (SIDE, SIDE)).save(file, "BMP")
    head = file.getvalue()[:-8]
    folder.mkdir(exist_ok=True)
    for start in range(first, first + rows, shard_rows):
        ids = range(start, min(first + rows, start + shard_rows))
        images = [head + (0 if hot and row % 2 else row + 1).to_bytes(8) for row in ids]
        pq.write_table(pa.table({"id": ids, "image": images}), folder / f"{start:09}.parquet", row_group_size=2500)


def measure(model: Path, rows: int, hot: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "in"), Path(scratch, "out")
        write_input(source, rows, hot)
        flags = ["--input", source, "--output", out, "--model", model, "--prompt", "Describe it."]
        flags += ["--set", f"engine.backend={BACKEND}", "--set", "engine.args.capacity=1024"]
        started, peak = time.perf_counter(), 0
        driver = psutil.Popen([sys.executable, "-m", "pipeline", "run", *flags], stdout=subprocess.DEVNULL)
        while driver.poll() is None:
            peak = max(peak, driver.memory_info().rss)
            time.sleep(0.05)
        seconds = time.perf_counter() - started
        summary = json.loads((out / "_summary.json").read_text())
        distinct = rows // 2 + 1 if hot else rows
        written = pq.read_table(out, columns=["id", "generated_text"]).drop_null()["id"]
        if (len(written), len(written.unique()), summary["requests_generated"]) != (rows, rows, distinct):
            raise SystemExit(f"The output is wrong: {summary}")
        state = {
            name: sum(file.stat().st_size for file in (out / "_state" / name).iterdir()) / rows
            for name in ("index", "answers")
        }
    return {
        "rows": rows,
        "hot": hot,
        "seconds": seconds,
        "driver_mib": peak / 2**20,
        "stage_seconds": summary["seconds"],
        "state_bytes_per_row": state,
    }


def main() -> None:
    keep_to_loopback()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--inputs", nargs="+", choices=["distinct", "hot"], default=["distinct", "hot"])
    parser.add_argument("--json", action="store_true")
    settings = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = write_checkpoint("smolvlm", Path(scratch), cheap=True, dtype="float32")
        for name in settings.inputs:
            results = [measure(model, rows, name == "hot") for rows in settings.rows]
            for result in results:
                growth = {f"{key}_growth": result[key] / results[0][key] for key in ("seconds", "driver_mib")}
                line = "{rows:>9,} rows: {seconds:.0f} s ({seconds_growth:.1f}x), "
                line += "driver {driver_mib:.0f} MiB ({driver_mib_growth:.2f}x)"
                print(
                    json.dumps(result | growth) if settings.json else f"{name:8} {line.format_map(result | growth)}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
