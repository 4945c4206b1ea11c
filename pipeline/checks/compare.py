"""`mmpipe compare`: a job's first rows, answered by the split path and by the stock model.

Each side runs in a process of its own, one after the other, on this machine. Neither writes any output.
"""

from __future__ import annotations

import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from pipeline.checks.agreement import TOLERANCES, Verdict
from pipeline.checks.local_answers import Case, answer_cases, judge_cases
from pipeline.checks.preview import preview_rows
from pipeline.config.job import EncoderConfig, Job
from pipeline.engines import EngineSpec, engine_class
from pipeline.engines.startup import family_module, one_line
from pipeline.errors import ConfigError, MmpipeError, RowError
from pipeline.media.frame_pairs import paired_infos, paired_tokens
from pipeline.planning.placement import Cluster, place
from pipeline.planning.resolved import ResolvedJob

if TYPE_CHECKING:
    from collections.abc import Sequence

    from pipeline.models.base import Family


@dataclass(frozen=True)
class Pair:
    row_id: str
    task: str
    split: str
    stock: str
    verdict: Verdict


@dataclass(frozen=True)
class Comparison:
    engine: str
    dtype: str
    pairs: list[Pair]
    skipped: list[dict[str, str]]  # rows that a run would file as errors
    log: str | None = None  # what both sides printed, which is kept unless they agree

    @property
    def agrees(self) -> bool:
        return bool(self.pairs) and all(pair.verdict.agrees for pair in self.pairs)

    def as_record(self) -> dict[str, Any]:
        return {
            "agrees": self.agrees,
            "engine": self.engine,
            "dtype": self.dtype,
            "tolerance": TOLERANCES[self.dtype],
            "requests": [
                {"row_id": pair.row_id, "task": pair.task, "split": pair.split, "stock": pair.stock}
                | asdict(pair.verdict)
                for pair in self.pairs
            ],
            "skipped": self.skipped,
            "log": self.log,
        }

    def __str__(self) -> str:
        lines = [f"skipped  {row['row_id']}: {row['message']}" for row in self.skipped]
        for pair in self.pairs:
            mark = "agrees " if pair.verdict.agrees else "DIFFERS"
            lines.append(f"{mark}  {pair.row_id} {pair.task}: {pair.verdict.reason}")
            if pair.split != pair.stock:
                lines += [f"  split: {pair.split!r}", f"  stock: {pair.stock!r}"]
        agreeing = sum(pair.verdict.agrees for pair in self.pairs)
        gap = max((pair.verdict.gap for pair in self.pairs), default=0.0)
        lines.append(
            f"{agreeing} of {len(self.pairs)} answers agree with stock {self.engine} in {self.dtype}. "
            f"Log-probabilities differ by up to {gap:.4f}; the limit is {TOLERANCES[self.dtype]}."
        )
        if rounded := sum(pair.verdict.rounding for pair in self.pairs):
            lines.append(
                f"{rounded} of those that agree are past the limit at a token where rounding alone gives either "
                "outcome, as it does when it switches an expert. They were compared only up to that token."
            )
        if self.log:
            lines.append(f"The engines' log is {self.log}.")
        return "\n".join(lines)


def compare(job: Job, rows: int) -> Comparison:
    """Every task is answered greedily, and one with choices or a schema as free text. Others' answers are not known."""
    resolved = ResolvedJob.resolve(job)
    if len(resolved.models) > 1:
        raise ConfigError("The job's tasks use several models or picture sizes: compare a job that has only one.")
    [resolved] = resolved.models
    family = resolved.family
    if not family.has_tower:
        raise ConfigError(f"{family.config.name} runs only as the stock model, so there is nothing to compare.")
    family.check_parallel(*job.engine.ranks)
    cases, lengths, skipped = _gather(resolved, rows)
    if not cases:
        reason = f"the first fails with: {skipped[0]['message']}" if skipped else "none has a prompt."
        raise MmpipeError(f"There is no row to compare; {reason}")
    spec = _spec(resolved, list(cases.values()), max(lengths))
    engine_class(spec.backend).check(family, spec)
    with tempfile.NamedTemporaryFile(prefix="mmpipe-compare-", suffix=".log", delete=False) as log:
        stock = answer_apart(family, replace(spec, embedded=False), list(cases.values()), log)
        split = answer_apart(family, spec, list(cases.values()), log, stock)
    pairs = [
        Pair(*name, getattr(ours, "text", ""), getattr(theirs, "text", ""), verdict)
        for name, (ours, verdict), theirs in zip(cases, split, stock, strict=True)
    ]
    comparison = Comparison(spec.backend, family.resolve_dtype(spec.device), pairs, skipped)
    if not comparison.agrees:
        return replace(comparison, log=log.name)
    os.unlink(log.name)
    return comparison


def _gather(resolved: ResolvedJob, rows: int) -> tuple[dict[tuple[str, str], Case], list[int], list[dict[str, str]]]:
    """The cases by row id and task, the context that each needs, and the rows left out."""
    family = resolved.family
    cases, lengths, skipped = {}, [], []
    for row in preview_rows(resolved.job, rows):
        try:
            if row.error:
                raise RowError(row.error["code"], row.error["message"])
            for task, messages in row.messages.items():
                tokens = paired_tokens(family, row.infos, family.encode_chat(messages))
                length = len(family.expand(tokens, paired_infos(family, row.infos))[0])
                max_tokens = min(resolved.job.tasks[task].max_tokens, resolved.context_length - length)
                if max_tokens < 1:
                    raise RowError("prompt_too_long", f"The prompt of {length} tokens fills the context.")
                adapter = resolved.tasks[task].adapter
                cases[row.row_id, task] = Case(messages, row.infos, row.media, max_tokens, adapter)
                lengths.append(length + max_tokens)
        except RowError as error:
            skipped.append({"row_id": row.row_id, "code": error.code, "message": error.message})
    return cases, lengths, skipped


def _spec(resolved: ResolvedJob, cases: Sequence[Case], context_length: int) -> EngineSpec:
    import torch

    from pipeline.runners.cluster import vllm_build

    # One replica on this machine, with the backend and device that a run would choose here.
    config = replace(resolved.job.engine, replicas=1)
    gpus = torch.cuda.device_count()
    machine = Cluster(os.cpu_count() or 1, gpus, gpus, can_grow=False, vllm=vllm_build())
    placement = place(replace(resolved.job, engine=config, encoder=EncoderConfig()), machine, has_tower=True)
    _require_stock(resolved.family, placement.backend)
    layouts = [resolved.family.layout(info) for case in cases for info in case.infos]
    return EngineSpec(
        config,
        placement.backend,
        placement.device,
        embedded=True,
        # The stock prompt may turn out longer, which should show as a difference and not as a refusal.
        context_length=min(2 * context_length, resolved.context_length),
        max_media=max(len(case.infos) for case in cases),
        max_media_tokens=max((len(layout.token_ids) for layout in layouts), default=0),
        gpu_memory=config.memory_share or 0.9,
        adapters=resolved.adapters,
        stock_video=bool(resolved.job.media.video and resolved.family.pairs_frames),
        queue_mib=placement.queue_mib,
    )


def _require_stock(family: Family, backend: str) -> None:
    module = family_module(family, "language") if backend == "transformers" else None
    if backend != "vllm" and not (module and importlib.import_module(module).Language.comparable):
        raise ConfigError(
            f"The {backend} engine has no stock {family.config.name} to compare with: set engine.backend to vllm."
        )


def answer_apart(
    family: Family,
    spec: EngineSpec,
    cases: Sequence[Case],
    log: IO[bytes] | None = None,
    stock: Sequence[Any] | None = None,
) -> list[Any]:
    """`answer_cases`, or with the stock answers `judge_cases`, in a fresh process that prints to the log."""
    work = answer_cases if stock is None else partial(judge_cases, stock=stock)
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder) / "exchange"
        exchange.write_bytes(pickle.dumps(partial(work, family, spec, cases)))
        command = [sys.executable, "-P", "-u", "-X", "faulthandler", "-m", "pipeline.checks.compare", str(exchange)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        status = subprocess.run(command, stdout=log, stderr=log, env=environment, check=False).returncode
        outcome: Any = MmpipeError(f"Its process ended with status {status}.")
        if not status:
            outcome = pickle.loads(exchange.read_bytes())
    if isinstance(outcome, list):
        return outcome
    side, where = "split" if spec.embedded else "stock", f" (see {log.name})" if log else ""
    raise type(outcome)(f"The {side} side failed{where}: {outcome}")


def _serve(exchange: Path) -> None:
    try:
        outcome = pickle.loads(exchange.read_bytes())()
    except Exception as error:
        traceback.print_exc()
        outcome = error if isinstance(error, MmpipeError) else MmpipeError(one_line(error))
    exchange.write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
