"""The GPU pods that a job needs, and the job with the choices pinned that those pods assume."""

from dataclasses import dataclass, replace

from pipeline.config.job import Job
from pipeline.engines.vllm.settings import why_no_hidden_states
from pipeline.planning.placement import Cluster, place
from pipeline.tasks.kinds import prompted


@dataclass(frozen=True)
class GpuGroup:
    role: str | None  # None when engine and encoder share the pod
    pods: int  # at most
    gpus: int  # in each


def pinned(job: Job) -> Job:
    """`auto` looks at the cluster's GPUs, and a cluster at zero shows none."""
    wanted = [task.hidden_states for task in prompted(job).values()]
    layers = frozenset(layer for states in wanted if states for layer in states.layers)
    chosen = "transformers" if why_no_hidden_states(layers, not all(wanted)) else "vllm"
    backend = chosen if job.engine.backend == "auto" else job.engine.backend
    mode = "pool" if job.encoder.mode == "auto" else job.encoder.mode
    engine = replace(job.engine, backend=backend, replicas=job.engine.replicas or 1)
    return replace(job, engine=engine, encoder=replace(job.encoder, mode=mode))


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
    place(job, Cluster(1, sum(group.pods * group.gpus for group in groups), size, True, "gpu"), has_tower=True)
    return groups


def _most(replicas: int | tuple[int, int] | None) -> int:
    return replicas[1] if isinstance(replicas, tuple) else replicas or 1
