"""Offline vLLM. Its front end prepares pictures on one thread, so here forked copies of it run on many cores."""

import io
import itertools
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any

from PIL import Image

from benchmarks.gpu.rates import Tally
from benchmarks.gpu.trial import WARM_UP_PICTURES, Line, Trial

_PICTURES_A_TASK = 8


def run(trial: Trial) -> Iterator[Line]:
    engine = trial.set_up_stock()
    from vllm import LLM, SamplingParams

    llm = LLM(trial.model, **trial.stock_arguments)
    plain = _requests(trial.prompts(trial.workloads[0]), trial.pictures(1)[0], "first")[0]
    llm.generate(plain, SamplingParams(**trial.sampling(trial.workloads[0])), use_tqdm=False)
    engine["start_seconds"] = round(time.time() - trial.started, 1)  # to its first answer

    files = trial.pictures(max(trial.rows.values()))
    for workload in trial.workloads:
        rows, prompts = trial.rows[workload.name], trial.prompts(workload)
        sampling = SamplingParams(**trial.sampling(workload))
        for label, count in (("warm", min(rows, WARM_UP_PICTURES)), ("timed", rows)):
            # Ids are never used twice, so no cache helps one pass with another's pictures.
            pictures = _front_ends(llm, prompts, files[:count], f"{workload.name}-{label}", trial.front_ends)
            tally = Tally(trial, workload)
            answer(llm, pictures, sampling, trial.in_flight(workload), tally)
        yield tally.line() | engine | {"front_ends": trial.front_ends}


def answer(llm: Any, pictures: Iterable[Sequence[Any]], sampling: Any, in_flight: int, tally: Tally) -> None:
    """Keep the engine fed with rendered requests. `LLM.generate` would not say when each answer came."""
    from vllm.sampling_params import RequestOutputKind

    sampling.output_kind = RequestOutputKind.FINAL_ONLY
    engine, room = llm.llm_engine, threading.Semaphore(in_flight)
    ready: SimpleQueue[Any] = SimpleQueue()

    def fetch() -> None:
        try:
            for request in tally.on_the_clock(pictures):
                room.acquire()
                ready.put(request)
            ready.put(None)
        except Exception as error:
            ready.put(error)

    threading.Thread(target=fetch, daemon=True).start()
    numbers, more = map(str, itertools.count()), True
    while more or engine.has_unfinished_requests():
        while more and not (ready.empty() and engine.has_unfinished_requests()):
            if isinstance(request := ready.get(), Exception):
                raise request
            if more := request is not None:
                engine.add_request(next(numbers), request, sampling)
        for output in engine.step() if engine.has_unfinished_requests() else ():
            if output.outputs[0].finish_reason not in ("stop", "length"):
                raise RuntimeError(f"vLLM ended a request with {output.outputs[0].finish_reason!r}.")
            tally.add(len(output.prompt_token_ids), len(output.outputs[0].token_ids), output.num_cached_tokens or 0)
            room.release()


def _requests(prompts: list[list[int]], file: bytes, key: str) -> list[dict[str, Any]]:
    media = {"multi_modal_data": {"image": Image.open(io.BytesIO(file))}, "multi_modal_uuids": {"image": key}}
    return [{"prompt_token_ids": list(tokens)} | media for tokens in prompts]


def _front_ends(llm: Any, prompts: list[list[int]], files: list[bytes], label: str, workers: int) -> Iterable[Any]:
    """Each picture's rendered requests. The copies' own caches leave the pixels out of all but the first."""
    from torch.utils.data import DataLoader

    from benchmarks.gpu import shared

    def render(numbers: list[int]) -> shared.Packed:
        pictures = (_requests(prompts, files[at], f"{label}-{at}") for at in numbers)
        return shared.pack(list(map(llm.renderer.render_cmpl, pictures)))

    tasks = DataLoader(
        range(len(files)),
        batch_size=_PICTURES_A_TASK,
        collate_fn=render,
        num_workers=min(workers, -(-len(files) // _PICTURES_A_TASK)),
        prefetch_factor=4,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: os.environ.update(OMP_NUM_THREADS="1"),
    )
    return (picture for task in tasks for picture in shared.unpack(task))
