"""Our towers on one GPU, beside stock transformers and a plain matmul. Exits 1 if a check fails.

python -m benchmarks.towers [--json] [TOWER ...]
"""

import argparse
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import torch
import transformers
from rich.console import Console
from rich.table import Table

from benchmarks import tower_trial
from benchmarks.tower_cases import CASES

ERROR_LIMIT = 1.5  # times stock's error at the same precision
SMOLVLM_SPEEDUP = 1.3  # times stock eager


def run(names: list[str], compiled: bool) -> dict[str, dict]:
    """A process a tower: they all load and compile at once, and then have the GPU to themselves in turn."""
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in names}
        for future in [worker.submit(tower_trial.prepare, name, compiled) for name, worker in workers.items()]:
            future.result()
        results = {}
        for name, worker in workers.items():
            print(f"Measuring {name}", file=sys.stderr)
            results[name] = worker.submit(tower_trial.measure).result()
            worker.shutdown()
        return results


def failures(name: str, result: dict) -> list[str]:
    error, rate = result["error"], result["items_per_second"]
    limits = dict.fromkeys(["ours", "new_sizes", "runner", "short_of_memory", "plain"], error["stock"])
    limits["ours_float16"] = error["stock_float16"]
    checks = {
        f"the error of {side} is over {ERROR_LIMIT} times stock's": error[side] <= ERROR_LIMIT * limit
        for side, limit in limits.items()
        if side in error
    }
    checks["new sizes compiled new kernels"] = result["kernels_compiled_later"] == 0
    checks["the memory cap split no batch"] = result["split_when_short_of_memory"]
    if "plain" in rate:
        checks["the fused kernels did not run"] = result["kernels_compiled"] > 0 and result["ops"] == "fused"
    if name == "smolvlm":
        checks[f"under {SMOLVLM_SPEEDUP} times stock"] = rate["ours"] >= SMOLVLM_SPEEDUP * rate["stock_eager"]
    return [f"{name}: {problem}" for problem, passed in checks.items() if not passed]


def show(report: dict) -> None:
    rates = ["stock_eager", "stock_compiled", "ours", "runner"]
    headings = ["times stock", "share (target)", "error / stock's", "warm-up s", "peak GiB"]
    table = Table("tower", *(f"{side.replace('_', ' ')} /s" for side in rates), *headings, title=report["gpu"])
    for name, result in report["towers"].items():
        rate, error = result["items_per_second"], result["error"]
        table.add_row(
            name,
            *(f"{rate[side]:,.0f}" if side in rate else "" for side in rates),
            f"{rate['ours'] / max(rate['stock_eager'], rate.get('stock_compiled', 0)):.2f}",
            f"{result['share_of_matmul']['ours']:.0%} ({result['target']:.0%})" if result["target"] else "",
            f"{error['ours'] / error['stock']:.2f}",
            f"{result['warm_up_seconds']:.1f}",
            f"{result['peak_gib']['ours']:.1f}",
        )
    Console().print(table, *report["failures"], sep="\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("towers", nargs="*", metavar="TOWER", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--json", action="store_true", help="print every figure as JSON")
    parser.add_argument("--no-compiled", action="store_true", help="leave out compiled stock, which is slow to build")
    arguments = parser.parse_args()
    if unknown := set(arguments.towers) - set(CASES):
        parser.error(f"no such tower: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    towers = run(arguments.towers or list(CASES), not arguments.no_compiled)
    report = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "towers": towers,
        "failures": [problem for name, result in towers.items() for problem in failures(name, result)],
    }
    if arguments.json:
        print(json.dumps(report))
    else:
        show(report)
    return 1 if report["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
