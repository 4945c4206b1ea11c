"""The checks with which a run starts, as far as they go without a cluster, the network, torch or weights."""

import importlib.util
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pipeline.config.job import Job
from pipeline.engines.base import EngineSpec
from pipeline.engines.startup import refuse_unknown_arguments
from pipeline.engines.vllm.settings import argument_names
from pipeline.io import storage
from pipeline.models import family_at_hand
from pipeline.models.base import Family
from pipeline.planning.placement import Cluster, place
from pipeline.planning.resolved import ResolvedJob, jobs_by_model
from pipeline.tasks.kinds import kind_of

_PLENTY = 1 << 30
_ANY_CLUSTER = Cluster(_PLENTY, _PLENTY, _PLENTY, can_grow=False, vllm="gpu")


def rehearse(job: Job, say: Callable[[str], None]) -> ResolvedJob | None:
    """Raises ConfigError as a run would. Returns the resolved job if the model is at hand; its keys are not a run's."""
    for name, task in job.tasks.items():
        kind_of(vars(task)).check(name, task)
    if not (job.tasks and all(task.model or job.model for task in job.tasks.values())):
        return None
    job = replace(job, tasks={name: replace(task, lora=_on_disk(task.lora)) for name, task in job.tasks.items()})
    parts = jobs_by_model(job)
    families = list(filter(None, (_rehearse_model(part, say) for part in parts)))
    if len(families) < len(parts):
        return None
    if not (job.engine.max_context or all(family.states_context for family in families)):
        job = replace(job, engine=replace(job.engine, context_length=_PLENTY))
    models = [part.model for part in parts]  # the job's own is not among them if every task names another
    return ResolvedJob.resolve(job, lambda model: families[models.index(model) if model in models else 0])


def _rehearse_model(job: Job, say: Callable[[str], None]) -> Family | None:
    assert job.model
    family = family_at_hand(replace(job.model, lora=_on_disk(job.model.lora)))
    place(job, _ANY_CLUSTER, family is None or family.has_tower)
    _check_vllm_arguments(job)
    if family is None:
        say(f"The job was not checked against {storage.redact(job.model.name)}; `mmpipe plan` does that.")
    else:
        family.check_parallel(*job.engine.ranks)
    return family


def _on_disk(location: str | None) -> str | None:
    return location if location and os.path.isdir(location) else None


def _check_vllm_arguments(job: Job) -> None:
    package = job.engine.backend == "vllm" and job.engine.args and importlib.util.find_spec("vllm")
    if package and package.origin:
        spec = EngineSpec(job.engine, "vllm", "gpu", False, context_length=2, max_media=1, max_media_tokens=1)
        refuse_unknown_arguments(spec, argument_names(Path(package.origin).parent))
