"""ray.data.llm's engine stage, behind tasks that decode. The workloads follow each other through one engine."""

import io
import math
import time
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from PIL import Image

from benchmarks.gpu.rates import LEAST_BATCHES, Tally
from benchmarks.gpu.trial import WARM_UP_PICTURES, Line, Trial

_BATCH = 64
_WARM = "warm"


def run(trial: Trial) -> Iterator[Line]:
    engine = trial.set_up_stock()
    import ray
    from ray.data.llm import build_processor, vLLMEngineProcessorConfig

    ray.init(include_dashboard=False)
    config = vLLMEngineProcessorConfig(
        model_source=trial.model,
        engine_kwargs=trial.stock_arguments | {"disable_log_stats": True},
        placement_group_config=None if trial.gpus else {"bundles": [{"CPU": 1, "GPU": 0}]},
        batch_size=_BATCH,
        max_concurrent_batches=math.ceil(max(map(trial.in_flight, trial.workloads)) / _BATCH),
        log_engine_metrics=False,
        chat_template_stage=False,
        tokenize_stage=False,
        detokenize_stage=False,
    )
    asks = {workload.name: (trial.prompts(workload), trial.sampling(workload)) for workload in trial.workloads}

    def request(row: dict[str, Any]) -> dict[str, Any]:
        prompts, sampling = asks[row["workload"]]
        return {
            "tokenized_prompt": prompts[row["question"]],
            "multimodal_data": {"image": Image.open(io.BytesIO(row.pop("image"))).convert("RGB")},
            "multimodal_uuids": {"image": row["id"]},
            "sampling_params": dict(sampling),
        }

    def reply(row: dict[str, Any]) -> dict[str, Any]:
        kept = ("workload", "id", "num_input_tokens", "num_generated_tokens")
        return {name: row[name] for name in kept} | {"time": time.time()}

    tallies = {workload.name: Tally(trial, workload) for workload in trial.workloads}
    rows = list(_rows(trial, tallies))
    blocks = [pa.Table.from_pylist(rows[at : at + _BATCH]) for at in range(0, len(rows), _BATCH)]
    processor = build_processor(config, preprocess=request, postprocess=reply)
    # Ray would otherwise restart an engine that dies, until the time is up.
    processor.get_stage_by_name("vLLMEngineStage").map_batches_kwargs["max_restarts"] = 0
    for row in processor(ray.data.from_arrow(blocks)).iter_rows():
        engine.setdefault("start_seconds", round(row["time"] - trial.started, 1))
        if row["id"].startswith(_WARM):
            continue
        tally = tallies[row["workload"]]
        if not tally.times:
            tally.began = row["time"]
        tally.add(row["num_input_tokens"], row["num_generated_tokens"], at=row["time"])
        if len(tally.times) == tally.sent:
            yield _line(tallies.pop(row["workload"])) | engine
            if not tallies:
                return
    yield from map(_line, tallies.values())  # it says how many answers are missing


def _line(tally: Tally) -> Line:
    return tally.line() | {"prompt_tokens_computed": None}  # the stage does not pass it on


def _rows(trial: Trial, tallies: dict[str, Tally]) -> Iterator[dict[str, Any]]:
    """No clock can stop a dataset part of the way, so a workload has `ray_rows` requests, or enough batches."""
    files = trial.pictures(max(trial.rows.values()))
    for workload in trial.workloads:
        each = len(workload.questions)
        count = min(trial.rows[workload.name], max(trial.ray_rows // each, LEAST_BATCHES * trial.batch(workload)))
        tallies[workload.name].sent = count * each
        for label, pictures in ((_WARM, min(count, WARM_UP_PICTURES // each)), ("timed", count)):
            for number, file in enumerate(files[:pictures]):
                row = {"workload": workload.name, "id": f"{label}-{workload.name}-{number}", "image": file}
                yield from (row | {"question": question} for question in range(each))
