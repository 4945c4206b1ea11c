"""mmpipe, as a user runs it."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq

import pipeline
from benchmarks.gpu.rates import steady_with_tower
from benchmarks.gpu.trial import Line, Trial, info_of
from benchmarks.gpu.workloads import CHOICES
from pipeline.runners.metrics import QueueGauge

_COMPARED_ROWS = 500
_REPORTED = (
    "engine",
    "encoder_mode",
    "seconds",
    "busy_seconds",
    "prompt_tokens",
    "prompt_tokens_computed",
    "engine_loads",
    "engine_idle_seconds",
)


def run(trial: Trial) -> Iterator[Line]:
    (workload,) = trial.workloads
    job, rows = trial.job(workload), trial.rows[workload.name]
    output = job["output"]
    shutil.rmtree(output, ignore_errors=True)
    waiting: list[tuple[float, float]] = []  # when, and the bytes of embeddings that were not yet answered

    def note(_: QueueGauge, held: dict[str, int]) -> None:
        waiting.append((time.time(), sum(size for stage, size in held.items() if "EncoderActor" in stage)))

    try:
        with mock.patch.object(QueueGauge, "update", note):
            summary = pipeline.run(**job)
        ended = time.time()
    finally:
        if (log := output / "_run.log").exists():
            print(log.read_text(), flush=True)

    files = list((output / "_state/answers").glob("*.pq"))
    answers = pq.read_table(files, columns=["time", "completion_tokens"], partitioning=None)
    asked = rows * len(workload.questions)
    if summary.rows_failed or {len(answers), summary.requests_generated} != {asked}:
        raise RuntimeError(
            f"{len(answers)} answers are stored for {asked} requests; {summary.rows_failed} rows failed."
        )
    times = np.sort(answers["time"].to_numpy())
    ahead = np.interp(times, *np.array(waiting).T) / _embedding_bytes(trial)
    yield {
        "workload": workload.name,
        **steady_with_tower(times, ahead, workload, trial.batch(workload) * summary.engine_loads, trial.tower_rate),
        "gpus": trial.gpus or 1,
        "set": trial.overrides,
        "pictures": rows,
        "answers": asked,
        "wall_seconds": round(ended - trial.started, 1),
        "first_answer_seconds": round(times.min() - trial.started, 1),
        "generated_tokens": int(answers["completion_tokens"].to_numpy().sum()),
        **{name: summary.as_dict()[name] for name in _REPORTED},
        **({"first_probabilities": _first_probabilities(output)} if workload.name == "choice" else {}),
    }


def _first_probabilities(output: Path) -> list[float]:
    """Of "yes". Other settings, such as FP8, are compared with the default ones by these."""
    infos = pq.read_table(output, columns=["answer0_info"])["answer0_info"][:_COMPARED_ROWS].to_pylist()
    return [round(dict(info["probabilities"])[CHOICES[0]], 4) for info in infos]


def _embedding_bytes(trial: Trial) -> float:
    rows = [trial.family.layout(info_of(file)).rows for file in trial.pictures(256)]
    return 2 * trial.family.embedding_width * sum(rows) / len(rows)
