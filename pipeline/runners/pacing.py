"""How large the infer step's parcels and queues are, and how many run at once at each stage."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import ray

from pipeline.config.job import Job
from pipeline.engines import EngineSpec, engine_class
from pipeline.planning.placement import Cluster, Placement
from pipeline.planning.resolved import ResolvedJob
from pipeline.records import Shard
from pipeline.runners.ray_internals import Sizes
from pipeline.stages.group import Work
from pipeline.stages.load import PARCEL_BYTES, PARCEL_PATCHES
from pipeline.stages.parcels import Order


@dataclass(frozen=True)
class Pace:
    parcel_patches: int  # Ray spends some 10 ms on a parcel at each stage, whatever its size
    encoder_calls: int  # parcels inside one encoder: enough to fill its next batches while one runs
    encoder_queue_mib: int  # of pixels on their way to one encoder
    engine_calls: int  # parcels inside one engine
    scheduling_seconds: float


# A GPU encodes a parcel in as little as 30 ms.
PACES = {"gpu": Pace(2 * PARCEL_PATCHES, 16, 4096, 32, 0.02), "cpu": Pace(PARCEL_PATCHES, 10, 0, 8, 0.05)}
_ROOMY_NODE_CPUS = 8
_CAPACITIES_HELD = 4
_MOST_BUNDLED = 32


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
    for_engines = 2 * placement.queue_mib * placement.engines.most
    for_encoders = PACES[placement.device].encoder_queue_mib * placement.encoders.most if placement.encoders else 0
    return (job.run.queue_mib or for_engines + for_encoders) << 20


def sizes(job: Job, cluster: Cluster, placement: Placement) -> Sizes:
    soft = queue_bytes(job, placement) * 3 // 4  # Ray lets the tasks that are running finish past its limit
    return Sizes(readers(cluster, placement), placement.engines.least, placement.engines.most, soft)


def engine_calls(placement: Placement) -> int:
    """Parcels inside one engine, within its byte budget."""
    return max(2, min(PACES[placement.device].engine_calls, (placement.queue_mib << 20) // PARCEL_BYTES))


def parcel_bytes(placement: Placement) -> int:
    """Of embeddings. A larger budget makes larger parcels, since the driver can schedule only about 100 a second."""
    return max(PARCEL_BYTES, (placement.queue_mib << 20) // PACES["gpu"].engine_calls)


def parcel_requests(placement: Placement, capacity: int, requests: int) -> int:
    """A parcel stays until its longest answer ends, so it takes several times the capacity to keep a batch full."""
    filling = math.ceil(_CAPACITIES_HELD * capacity / engine_calls(placement))
    return min(filling, math.ceil(requests / (4 * placement.engines.most)))


def orders(
    resolved: ResolvedJob,
    run: str,
    placement: Placement,
    spec: EngineSpec,
    work: Sequence[tuple[Shard, Work]],
    numbers: Iterator[int],
) -> list[Order]:
    capacity = engine_class(spec.backend).capacity(spec)
    size = parcel_requests(placement, capacity, sum(part.requests for _, part in work))
    return [Order(next(numbers), resolved, run, size, shards) for shards in _bundles(work, size)]


def _bundles(work: Sequence[tuple[Shard, Work]], least_requests: int) -> Iterator[list[tuple[Shard, str]]]:
    """Small shards go to one reader together, so that their parcels are as full as a large one's."""
    bundle, requests = [], 0
    for shard, part in work:
        bundle.append((shard, str(part.uri)))
        requests += part.requests
        if requests >= least_requests or len(bundle) == _MOST_BUNDLED:
            yield bundle
            bundle, requests = [], 0
    if bundle:
        yield bundle
