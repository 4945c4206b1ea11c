"""Whole jobs beside plain offline vLLM: python -m benchmarks.end_to_end [--rows N] [--json]

Each side runs in its own process on the same Parquet file, with the same cores, precision, tiling and number of
answer tokens. A side's start-up is its wall time on a one-row job; its rate counts the rest of the time.
"""

import argparse
import hashlib
import io
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.photos import jpeg
from pipeline.models import open_family
from pipeline.models.config import ModelConfig

QUESTIONS = (
    "Describe this photo in detail.",
    "List the objects in this photo and say where each one is.",
    "Describe the colours and the light in this photo in detail.",
    "Write a long caption for this photo.",
    "Explain at length what is happening in this photo.",
)
WORKLOADS = ("distinct", "repeats", "questions", "nightly")


def workload_rows(name: str, rows: int) -> list[tuple[int, str]]:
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


def write_rows(path: Path, pairs: list[tuple[int, str]]) -> None:
    path.parent.mkdir(exist_ok=True)
    table = {"image": [jpeg(number) for number, _ in pairs], "prompt": [question for _, question in pairs]}
    pq.write_table(pa.table(table), path)


def run_mmpipe(settings: argparse.Namespace, folder: Path) -> None:
    import pipeline

    job = {
        "model": {"name": settings.model, "max_tiles": settings.max_tiles or None},
        "engine": {"backend": "vllm", "tensor_parallel": settings.tensor_parallel},
        "tasks": {"answer": {"max_tokens": settings.max_tokens}},
    }
    summary = pipeline.run(job, input=folder / "in", output=folder / "mmpipe")
    if summary.rows_failed:
        raise SystemExit(f"{summary.rows_failed} rows failed")
    rows = pq.read_table(folder / "mmpipe").to_pylist()
    save_answers(folder / "mmpipe.json", [(row["answer"], row["answer_info"]["completion_tokens"]) for row in rows])


def run_vllm(settings: argparse.Namespace, folder: Path) -> None:
    """As an expert would: one batch, prefix caching, media ids, a short context, and no tower profiling on a CPU."""
    import torch
    from PIL import Image
    from vllm import LLM, SamplingParams

    family = open_family(ModelConfig(settings.model, max_tiles=settings.max_tiles or None))
    device = "gpu" if torch.cuda.is_available() else "cpu"
    on_cpu = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 30, "skip_mm_profiling": True}
    engine = LLM(
        settings.model,
        dtype=family.resolve_dtype(device),
        tensor_parallel_size=settings.tensor_parallel,
        max_model_len=settings.peer_context,
        enable_prefix_caching=True,
        limit_mm_per_prompt={"image": 1},
        mm_processor_kwargs=dict(family.processor_kwargs),
        **(on_cpu if device == "cpu" else {}),
    )
    tokenizer = engine.get_tokenizer()
    template = (family.checkpoint.read_json("chat_template.json") or {}).get("chat_template")
    prompts = []
    for row in pq.read_table(folder / "in").to_pylist():
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["prompt"]}]}
        prompts.append(
            {
                "prompt": tokenizer.apply_chat_template(
                    [turn], chat_template=template, tokenize=False, add_generation_prompt=True
                ),
                "multi_modal_data": {"image": Image.open(io.BytesIO(row["image"]))},
                "multi_modal_uuids": {"image": hashlib.sha256(row["image"]).hexdigest()},
            }
        )
    results = engine.generate(prompts, SamplingParams(temperature=0, max_tokens=settings.max_tokens), use_tqdm=False)
    outputs = [result.outputs[0] for result in results]
    save_answers(folder / "vllm.json", [(output.text.strip(), len(output.token_ids)) for output in outputs])


SIDES = {"mmpipe": run_mmpipe, "vllm": run_vllm}


def save_answers(path: Path, answers: list[tuple[str, int]]) -> None:
    path.write_text(json.dumps(answers))


def timed(side: str, folder: Path) -> float:
    from pipeline.runtime.cluster import vllm_build

    command = [sys.executable, "-m", "benchmarks.end_to_end", *sys.argv[1:], "--side", side, "--folder", str(folder)]
    on_cpu = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCHDYNAMO_DISABLE": "1"}
    environment = (on_cpu if side == "vllm" and vllm_build() == "cpu" else {}) | dict(os.environ)
    started = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    if result.returncode:
        raise SystemExit(f"{side} failed:\n{result.stdout[-2000:]}{result.stderr[-4000:]}")
    return time.perf_counter() - started


def measure(name: str, rows: int, folder: Path, startup: dict[str, float]) -> dict[str, Any]:
    folder.mkdir()
    pairs = workload_rows(name, rows)
    if name == "nightly":  # last night's run is not timed; the peer has no memory of it
        old = rows - rows // 10
        write_rows(folder / "in/0.parquet", pairs[:old])
        timed("mmpipe", folder)
        pairs = pairs[old:]
    write_rows(folder / "in/1.parquet", pairs)
    seconds = {side: timed(side, folder) for side in SIDES}
    answers = {side: json.loads((folder / f"{side}.json").read_text()) for side in SIDES}
    rates = {side: (rows - 1) / (seconds[side] - startup[side]) for side in SIDES}
    return {
        "workload": name,
        "seconds": seconds,
        "rows_per_second": rates,
        "rate_ratio": rates["mmpipe"] / rates["vllm"],
        "wall_ratio": seconds["vllm"] / seconds["mmpipe"],
        "answer_tokens": {side: sum(tokens for _, tokens in answers[side]) for side in SIDES},
        "equal_answers": sum(ours == theirs for ours, theirs in zip(*answers.values(), strict=True)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--max-tiles", type=int, default=1, help="0 leaves the model's own sizing")
    parser.add_argument("--max-tokens", type=int, default=16)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--peer-context", type=int, default=512, help="vLLM's max_model_len")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.side:
        SIDES[settings.side](settings, settings.folder)
        return

    open_family(ModelConfig(settings.model)).checkpoint.folder()  # no side pays for the download
    with tempfile.TemporaryDirectory() as scratch:
        write_rows(Path(scratch, "in/0.parquet"), [(10**6, QUESTIONS[0])])
        startup = {side: timed(side, Path(scratch)) for side in SIDES}
        results = [measure(name, settings.rows, Path(scratch, name), startup) for name in settings.workloads]
    if settings.json:
        print(json.dumps({"rows": settings.rows, "startup_seconds": startup, "workloads": results}))
        return
    print("Start-up: " + ", ".join(f"{side} {seconds:.0f} s" for side, seconds in startup.items()))
    for result in results:
        sides = ", ".join(
            f"{side} {result['rows_per_second'][side]:.2f} rows/s in {result['seconds'][side]:.0f} s" for side in SIDES
        )
        print(
            f"{result['workload']:10} {sides}: {result['rate_ratio']:.2f}x the rate, {result['wall_ratio']:.2f}x "
            f"by wall time, {result['equal_answers']} of {settings.rows} answers equal"
        )


if __name__ == "__main__":
    main()
