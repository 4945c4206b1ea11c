"""How large the infer step's parcels and queues are, and how many run at once at each stage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import ray

from pipeline.job import Job
from pipeline.recipe import Recipe
from pipeline.runtime.placement import Cluster, Placement
from pipeline.stages.group import Work
from pipeline.stages.load import PARCEL_PATCHES, parcel_rows


@dataclass(frozen=True)
class Pace:
    parcel_patches: int  # Ray spends some 10 ms on a parcel at each stage, whatever its size
    encoder_calls: int  # parcels inside one encoder: enough to fill its next batches while one runs
    encoder_queue_mib: int  # of pixels on their way to one encoder
    scheduling_seconds: float


# A GPU encodes a parcel in as little as 30 ms.
PACES = {"gpu": Pace(2 * PARCEL_PATCHES, 16, 4096, 0.02), "cpu": Pace(PARCEL_PATCHES, 10, 0, 0.1)}
_ROOMY_NODE_CPUS = 8
_CAPACITIES_HELD = 4
_MAX_ENGINE_CALLS = 256


def readers(cluster: Cluster, placement: Placement) -> int:
    return max(1, cluster.cpus // 2, 2 * (placement.engines.most - 1))


def cpus_to_prepare(placement: Placement) -> float:
    """Over one leaves cores for the readers and actors, which reserve none. Without any, a GPU waits for its host."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    roomy = any(node.get("GPU") and node.get("CPU", 0) >= _ROOMY_NODE_CPUS for node in nodes)
    return 1.2 if placement.device == "gpu" and roomy else 1


def workers(cluster: Cluster, placement: Placement, shards: int) -> dict[str, int]:
    """How many work side by side at each stage, at most."""
    return {
        "fetch": min(shards, readers(cluster, placement)),
        "prepare": max(1, int(cluster.cpus / cpus_to_prepare(placement))),
        "encoder": placement.encoders.most if placement.encoders else 1,
        "engine": placement.engines.most,
    }


def queue_bytes(job: Job, placement: Placement) -> int:
    for_engines = 2 * job.engine.queue_mib * placement.engines.most
    for_encoders = PACES[placement.device].encoder_queue_mib * placement.encoders.most if placement.encoders else 0
    return (job.run.queue_mib or for_engines + for_encoders) << 20


def engine_calls(recipe: Recipe, parts: Sequence[Work], capacity: int, parcel_requests: int, pace: Pace) -> int:
    """Parcels inside one engine, within its byte budget.

    Each stays until its longest answer ends, so it takes several times the engine's capacity to keep its batch full.
    """
    items = sum(part.items for part in parts)
    requests = sum(part.requests for part in parts) / items
    rows = max(1.0, sum(part.embedding_rows for part in parts) / items)
    most_items = math.ceil(min(parcel_requests / requests, parcel_rows(recipe.family, pace.parcel_patches) / rows))
    parcel_items = items / sum(math.ceil(part.items / most_items) for part in parts)  # a shard's end closes one too
    parcel_bytes = min(most_items, max(part.items for part in parts)) * rows * recipe.family.hidden_size * 2
    wanted = math.ceil(_CAPACITIES_HELD * capacity / (parcel_items * requests))
    return max(2, min(wanted, int((recipe.job.engine.queue_mib << 20) // parcel_bytes), _MAX_ENGINE_CALLS))
