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
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.engines import EngineSpec, engine_class
from pipeline.engines.agreement import TOLERANCES, Verdict, judge
from pipeline.engines.startup import family_module, one_line
from pipeline.engines.trial import Case, answer_cases
from pipeline.errors import ConfigError, MmpipeError, RowError
from pipeline.job import EncoderConfig, Job
from pipeline.preview import preview_rows
from pipeline.recipe import Recipe
from pipeline.runtime.placement import Cluster, place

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
        return "\n".join(lines)


def compare(job: Job, rows: int) -> Comparison:
    """Every task is answered greedily, and one with choices or a schema as free text."""
    recipe = Recipe.resolve(job)
    family = recipe.family
    if not family.has_tower:
        raise ConfigError(f"{family.config.name} runs only as the stock model, so there is nothing to compare.")
    family.check_parallel(*job.engine.ranks)
    cases, lengths, skipped = _gather(recipe, rows)
    if not cases:
        reason = f"the first fails with: {skipped[0]['message']}" if skipped else "none has a prompt."
        raise MmpipeError(f"There is no row to compare; {reason}")
    spec = _spec(recipe, list(cases.values()), max(lengths))
    engine_class(spec.backend).check(family, spec)
    split, stock = (
        answer_apart(family, replace(spec, embedded=embedded), list(cases.values())) for embedded in (True, False)
    )
    dtype = family.resolve_dtype(spec.device)
    pairs = [_pair(*name, ours, theirs, dtype) for name, ours, theirs in zip(cases, split, stock, strict=True)]
    return Comparison(spec.backend, dtype, pairs, skipped)


def _gather(recipe: Recipe, rows: int) -> tuple[dict[tuple[str, str], Case], list[int], list[dict[str, str]]]:
    """The cases by row id and task, the context that each needs, and the rows left out."""
    family = recipe.family
    cases, lengths, skipped = {}, [], []
    for row in preview_rows(recipe.job, rows):
        try:
            if row.error:
                raise RowError(row.error["code"], row.error["message"])
            for task, messages in row.messages.items():
                length = len(family.expand(family.encode_chat(messages), row.infos)[0])
                max_tokens = min(recipe.job.tasks[task].max_tokens, recipe.context_length - length)
                if max_tokens < 1:
                    raise RowError("prompt_too_long", f"The prompt of {length} tokens fills the context.")
                adapter = recipe.tasks[task].adapter
                cases[row.row_id, task] = Case(messages, row.infos, row.media, max_tokens, adapter)
                lengths.append(length + max_tokens)
        except RowError as error:
            skipped.append({"row_id": row.row_id, "code": error.code, "message": error.message})
    return cases, lengths, skipped


def _spec(recipe: Recipe, cases: Sequence[Case], context_length: int) -> EngineSpec:
    import torch

    from pipeline.runtime.cluster import vllm_build

    # One replica on this machine, with the backend and device that a run would choose here.
    config = replace(recipe.job.engine, replicas=1)
    gpus = torch.cuda.device_count()
    machine = Cluster(os.cpu_count() or 1, gpus, gpus, can_grow=False, vllm=vllm_build())
    placement = place(replace(recipe.job, engine=config, encoder=EncoderConfig()), machine, has_tower=True)
    _require_stock(recipe.family, placement.backend)
    layouts = [recipe.family.layout(info) for case in cases for info in case.infos]
    return EngineSpec(
        config,
        placement.backend,
        placement.device,
        embedded=True,
        # The stock prompt may turn out longer, which should show as a difference and not as a refusal.
        context_length=min(2 * context_length, recipe.context_length),
        max_media=max(len(case.infos) for case in cases),
        max_media_tokens=max((len(layout.token_ids) for layout in layouts), default=0),
        gpu_memory=config.memory_share or 0.9,
        adapters=recipe.adapters,
    )


def _require_stock(family: Family, backend: str) -> None:
    module = family_module(family, "language") if backend == "transformers" else None
    if backend != "vllm" and not (module and importlib.import_module(module).Language.comparable):
        raise ConfigError(
            f"The {backend} engine has no stock {family.config.name} to compare with: set engine.backend to vllm."
        )


def _pair(row_id: str, task: str, split: Any, stock: Any, dtype: str) -> Pair:
    for side, answer in (("split", split), ("stock", stock)):
        if isinstance(answer, RowError):
            texts = (getattr(split, "text", ""), getattr(stock, "text", ""))
            return Pair(row_id, task, *texts, Verdict(False, f"the {side} side failed: {answer}"))
    return Pair(row_id, task, split.text, stock.text, judge(split, stock, TOLERANCES[dtype]))


def answer_apart(family: Family, spec: EngineSpec, cases: Sequence[Case]) -> list[Any]:
    """`answer_cases` in a fresh process. Its chatter goes to a log, which is kept if it fails."""
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.NamedTemporaryFile(prefix="mmpipe-compare-", suffix=".log", delete=False) as log,
    ):
        exchange = Path(folder) / "exchange"
        exchange.write_bytes(pickle.dumps((family, spec, cases)))
        command = [sys.executable, "-P", "-m", "pipeline.compare", str(exchange)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        status = subprocess.run(command, stdout=log, stderr=log, env=environment, check=False).returncode
        outcome = None if status else pickle.loads(exchange.read_bytes())
    if isinstance(outcome, list):
        os.unlink(log.name)
        return outcome
    side = "split" if spec.embedded else "stock"
    if isinstance(outcome, MmpipeError):
        raise type(outcome)(f"The {side} side failed (see {log.name}): {outcome}")
    raise MmpipeError(f"The {side} side ended with status {status}: see {log.name}.")


def _serve(exchange: Path) -> None:
    outcome: object
    try:
        outcome = answer_cases(*pickle.loads(exchange.read_bytes()))
    except MmpipeError as error:
        outcome = error
    except Exception as error:
        traceback.print_exc()
        outcome = MmpipeError(one_line(error))
    exchange.write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
