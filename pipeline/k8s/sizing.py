"""The GPU pods that a job needs, and the job with the choices pinned that those pods assume."""

from dataclasses import dataclass, replace

from pipeline.config.job import Job
from pipeline.planning.placement import Cluster, place
from pipeline.planning.resolved import jobs_by_model

_CACHE_GIB = 20  # for each GPU of an engine, since a model's size cannot be known without fetching it


@dataclass(frozen=True)
class GpuGroup:
    role: str | None  # None when engine and encoder share the pod
    pods: int  # at most
    gpus: int  # in each


def pinned(job: Job) -> Job:
    """The encoder mode stays open: each of the job's models has its own, and the pods serve both."""
    # vLLM gives the last layer's hidden states only, and only the run can tell which layer that is.
    chosen = "auto" if any(task.hidden_states for task in job.tasks.values()) else "vllm"
    backend = chosen if job.engine.backend == "auto" else job.engine.backend
    return replace(job, engine=replace(job.engine, backend=backend, replicas=job.engine.replicas or 1))


def gpu_groups(job: Job, node_gpus: int) -> list[GpuGroup]:
    """For a pinned job. An engine has one pod, or the fewest equal pods that fit the nodes."""
    if job.only_dedupes:
        return []
    ranks = job.engine.gpus
    sizes = [size for size in range(1, min(ranks, node_gpus) + 1) if ranks % size == 0]
    size = max(sizes, key=lambda size: (size % job.engine.ranks[0] == 0, size))  # tensor ranks talk the most
    engines = GpuGroup("engine", _most(job.engine.replicas) * ranks // size, size)
    encoders = _most(job.encoder.replicas)
    encoder_group = GpuGroup("encoder", job.encoder.cards(encoders), 1)
    if job.only_embeds:
        groups = [encoder_group]
    elif job.encoder.mode == "engine":
        groups = [engines]
    elif (engines.pods, size, encoders) == (1, 1, 1):
        groups = [replace(engines, role=None)]
    else:
        groups = [engines, encoder_group]
    # Refuses now what the run would refuse on this cluster.
    cluster = Cluster(1, sum(group.pods * group.gpus for group in groups), size, True, "gpu")
    for part in jobs_by_model(job):
        place(part, cluster, has_tower=True)
    return groups


def cache_gib(job: Job) -> int:
    """Every pod of an engine downloads the whole of each model that the job uses."""
    tasks = () if job.only_dedupes else job.tasks
    checkpoints = {(model.name, model.revision) for name in tasks for model in job.models_of(name)}
    return _CACHE_GIB * job.engine.gpus * len(checkpoints)


def _most(replicas: int | tuple[int, int] | None) -> int:
    return replicas[1] if isinstance(replicas, tuple) else replicas or 1
