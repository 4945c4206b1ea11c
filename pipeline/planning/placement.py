"""The `auto` choices, and how both pools fit on the cluster. Pure arithmetic: no Ray."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pipeline.config.engine import LEAST_QUEUE_MIB, MOST_PER_GPU, NO_ENGINE
from pipeline.config.job import Job
from pipeline.config.nodes import KEPT_OFF
from pipeline.errors import ConfigError
from pipeline.tasks.kinds import prompted

_SHARED_ENGINE_MEMORY = 0.8
_OWN_ENGINE_MEMORY = 0.9
_SHARED_MEMORY = 0.96  # of a card, for an engine and an encoder together
_ENCODER_BYTES = 6 << 30
_CPUS_PER_ENGINE = 5  # its two processes, and a share of the decoding and resizing
_CARD_PER_WEIGHTS = 6  # an engine that shares a GPU has this many times its weights' size, mostly for its cache
_LEAST_ENGINE_BYTES = 20 << 30
_ENGINES_PER_ENCODER = 4  # fewer engines than this lose more to an encoder's GPU than they gain from it
_QUEUE_TOKENS = 1 << 19  # of embeddings, which an engine holds until their answers end: about as many as its cache does
_QUEUES_PER_STORE = 4  # Ray's object store also holds what waits for the engine, and the pixels
_CACHE_ARGUMENTS = frozenset({"kv_cache_memory_bytes", "num_gpu_blocks_override", "max_num_seqs"})


@dataclass(frozen=True)
class Node:
    gpus: int
    role: str | None = None

    def takes(self, stage: str) -> bool:
        return self.role not in KEPT_OFF[stage]


@dataclass(frozen=True)
class Cluster:
    cpus: int
    gpus: int  # the most that it can have
    node_gpus: int  # on its largest node
    can_grow: bool
    vllm: Literal["gpu", "cpu"] | None  # the build on its workers
    card_bytes: int | None = None  # of its smallest GPU, if one is up
    nodes: tuple[Node, ...] = ()  # that hold those GPUs. If none is given, all but the last are of the largest size
    store_bytes: int = 0  # of Ray's object store for each GPU, on the node that has the least

    @classmethod
    def of(cls, nodes: Sequence[Node], cpus: int, can_grow: bool = False) -> "Cluster":
        counts = [node.gpus for node in nodes]
        holding = tuple(node for node in nodes if node.gpus)
        return cls(cpus, sum(counts), max(counts, default=0), can_grow, None, None, holding)

    def sizes(self, stage: str) -> list[int]:
        """The GPUs of each node that the stage may use."""
        if self.nodes or not self.gpus:
            return [node.gpus for node in self.nodes if node.takes(stage)]
        full, rest = divmod(self.gpus, self.node_gpus)
        return [self.node_gpus] * full + [rest] * bool(rest)

    def room(self, ranks: int, spans_nodes: bool, encoder_cards: int = 0) -> int:
        """How many engines fit when the encoders have that many GPUs to themselves."""
        sizes = self.sizes("engines")
        if sum(self.sizes("encoders")) < encoder_cards:
            return 0
        step = 1 if spans_nodes else ranks  # an engine on one node takes that node's GPUs in steps of its size
        own = [node.gpus for node in self.nodes if node.takes("engines") and not node.takes("encoders")]
        elsewhere = sum(node.gpus for node in self.nodes if node.takes("encoders") and not node.takes("engines"))
        open_to_both = sum(sizes) - sum(own) - max(0, encoder_cards - elsewhere)
        steps = min(sum(size // step for size in sizes), sum(size // step for size in own) + open_to_both // step)
        return steps * step // ranks


@dataclass(frozen=True)
class Pool:
    least: int
    most: int
    gpus: float = 0  # that each actor takes from Ray
    memory: float | None = None  # each actor's share of a card


@dataclass(frozen=True)
class Placement:
    backend: str
    device: Literal["cpu", "gpu"]
    engines: Pool
    encoders: Pool | None  # None in encoder mode `engine`
    backend_reason: str = ""
    mode_reason: str = ""
    spans_nodes: bool = False
    engines_on_gpu: int = 1
    shares_gpu: bool = False  # the encoders run on the engines' GPUs
    queue_mib: int = LEAST_QUEUE_MIB  # of embeddings that one engine may hold

    @property
    def mode(self) -> str:
        return "pool" if self.encoders else "engine"


def place(
    job: Job,
    cluster: Cluster,
    has_tower: bool,
    vllm_lacks: str | None = None,
    weights: int = 0,
    stock_by_default: bool = False,
    embedding_width: int = 0,
) -> Placement:
    """`vllm_lacks` says why vLLM cannot run the job's tasks, if it cannot. `weights` is the model's size in bytes."""
    if job.encoder.mode == "engine" and prompted(job) != job.tasks:
        raise ConfigError("An embedding task needs the encoder pool: set encoder.mode to auto or pool.")
    if job.only_embeds:
        return with_queue(job, _encoders_alone(job, cluster), cluster, embedding_width)
    backend, reason = _backend(job, cluster, vllm_lacks)
    mode, mode_reason = _forced_mode(job, backend, has_tower)
    if mode == "auto" and stock_by_default:
        mode, mode_reason = "engine", "this model takes the pool once model.max_pixels is set"
    if cluster.gpus and (backend, cluster.vllm) != ("vllm", "cpu"):
        placement = _on_gpus(job, cluster, backend, mode)
        placement = _divided(placement, job.engine.per_gpu or _engines_on_gpu(job, cluster, placement, weights))
    else:
        placement = _on_cpus(job, cluster, backend, mode)
    placement = with_queue(job, placement, cluster, embedding_width)
    return replace(placement, backend_reason=reason, mode_reason=mode_reason or placement.mode_reason)


def with_queue(job: Job, placement: Placement, cluster: Cluster, embedding_width: int) -> Placement:
    """A queue of fixed size would leave a wide model's batch mostly empty."""
    room = cluster.store_bytes * job.engine.gpus / (placement.engines_on_gpu * _QUEUES_PER_STORE)
    fitting = int(min(2 * embedding_width * _QUEUE_TOKENS, room)) >> 20 if placement.encoders else 0
    return replace(placement, queue_mib=job.engine.queue_mib or max(LEAST_QUEUE_MIB, fitting))


def can_start(job: Job, placement: Placement, cluster: Cluster) -> bool:
    """Whether one engine and one encoder fit, which is all that a run needs in order to go on."""
    if not placement.engines.gpus:
        return placement.device == "cpu" or any(cluster.sizes("encoders"))
    cards = int(bool(placement.encoders) and not placement.shares_gpu)
    return cluster.room(job.engine.gpus, placement.spans_nodes, cards) > 0


def grown(job: Job, placement: Placement, cluster: Cluster) -> Placement:
    """With the further engines that fit now that nodes have joined, as far as `engine.replicas` allows."""
    engines, encoders = placement.engines, placement.encoders
    if not engines.gpus:
        return placement
    cards = job.encoder.cards(encoders.least) if encoders and not placement.shares_gpu else 0
    room = cluster.room(job.engine.gpus, placement.spans_nodes, cards)
    most = max(engines.most, min(room, _pool(job.engine.replicas or room).most) * placement.engines_on_gpu)
    fills = job.engine.replicas is None and engines.least == engines.most
    return replace(placement, engines=replace(engines, least=most if fills else engines.least, most=most))


def _encoders_alone(job: Job, cluster: Cluster) -> Placement:
    encoders, share = _pool(job.encoder.replicas), job.encoder.gpu_memory
    reasons = "the job asks only for embeddings", "only the vision encoder runs"
    if not (cluster.gpus or share):
        return Placement(NO_ENGINE, "cpu", encoders, encoders, *reasons)
    if (needed := job.encoder.cards(encoders.least)) > sum(cluster.sizes("encoders")):
        raise ConfigError(
            f"The encoders need {needed} GPU(s) and the cluster has {_described(cluster)}: lower encoder.replicas."
        )
    return Placement(NO_ENGINE, "gpu", encoders, replace(encoders, gpus=share or 1, memory=share), *reasons)


def _backend(job: Job, cluster: Cluster, vllm_lacks: str | None) -> tuple[str, str]:
    if job.engine.backend != "auto":
        return job.engine.backend, "as the job says"
    if cluster.vllm is None:
        return "transformers", "vLLM is not installed"
    if vllm_lacks:
        return "transformers", vllm_lacks
    if cluster.vllm == ("gpu" if cluster.gpus else "cpu"):
        return "vllm", f"its {cluster.vllm.upper()} build is installed"
    return "transformers", f"the installed vLLM runs only on {cluster.vllm.upper()}s"


def _forced_mode(job: Job, backend: str, has_tower: bool) -> tuple[str, str]:
    mode = job.encoder.mode
    if not has_tower and (mode == "pool" or backend == "transformers"):
        raise ConfigError(
            "mmpipe has no vision encoder for this model, so it needs engine.backend: vllm and encoder.mode: engine."
        )
    if mode == "engine" and backend == "transformers":
        raise ConfigError("encoder.mode: engine needs vLLM; the transformers engine takes encoder.mode: pool.")
    if mode != "auto":
        return mode, "as the job says"
    if not has_tower:
        return "engine", "only vLLM has this model's vision encoder"
    if backend == "transformers":
        return "pool", "the transformers engine takes embeddings"
    if prompted(job) != job.tasks:
        return "pool", "a task asks for embeddings"
    return "auto", ""


def _pool(replicas: int | tuple[int, int]) -> Pool:
    return Pool(*replicas) if isinstance(replicas, tuple) else Pool(replicas, replicas)


def _on_cpus(job: Job, cluster: Cluster, backend: str, mode: str) -> Placement:
    engines = _pool(job.engine.replicas or 1)
    ranks = job.engine.gpus
    cpu_ranks = job.engine.backend == "vllm" and cluster.vllm == "cpu" and ranks * engines.least <= cluster.cpus
    if (ranks > 1 and not cpu_ranks) or job.engine.gpu_memory or job.encoder.gpu_memory:
        raise ConfigError(
            f"The job asks for {ranks * engines.least} GPU(s) and the cluster has none that {backend} can use: "
            "remove the parallelism and gpu_memory settings, or run where there are GPUs."
        )
    encoders = None if mode == "engine" else _pool(job.encoder.replicas)
    return Placement(backend, "cpu", engines, encoders, mode_reason="it takes no GPU from the engines")


def _on_gpus(job: Job, cluster: Cluster, backend: str, mode: str) -> Placement:
    ranks = job.engine.gpus
    asked = None if job.engine.replicas is None else _pool(job.engine.replicas)
    least = asked.least if asked else 1
    spans = ranks > max(cluster.sizes("engines"), default=0)
    if (alone := cluster.room(ranks, spans)) < least:
        raise ConfigError(
            f"The engines need {least * ranks} GPUs ({least} x {ranks} ranks) and the cluster has "
            f"{_described(cluster)}: lower engine.replicas or the parallelism."
        )
    encoders = replace(_pool(job.encoder.replicas), gpus=job.encoder.gpu_memory or 1, memory=job.encoder.gpu_memory)
    encoder_cards = job.encoder.cards(encoders.least)
    apart = cluster.room(ranks, spans, encoder_cards)
    fits_apart = apart >= least
    spare = apart == alone or alone >= _ENGINES_PER_ENCODER
    can_share = ranks == 1 and any(cluster.sizes("encoders"))

    def engines(room: int) -> Pool:
        pool = replace(asked, most=min(asked.most, room)) if asked else Pool(1 if cluster.can_grow else room, room)
        return replace(pool, gpus=ranks, memory=job.engine.memory_share or _OWN_ENGINE_MEMORY)

    if mode != "engine" and fits_apart and (asked or spare or (mode == "pool" and ranks > 1)):
        return Placement(backend, "gpu", engines(apart), encoders, "", "the cluster has a GPU for the encoder", spans)
    if mode == "engine" or (mode == "auto" and not (can_share and alone == 1)):
        return Placement(backend, "gpu", engines(alone), None, "", "the engines need every GPU", spans)
    if not can_share:
        raise ConfigError(
            f"The engines and encoders need {least * ranks} + {encoder_cards} GPUs and the cluster has "
            f"{_described(cluster)}: set encoder.mode: engine, or lower the replicas or the parallelism."
        )
    pools = _share_cards(job, cluster, engines(alone), encoders)
    return Placement(backend, "gpu", *pools, "", "it shares the engine's GPU", shares_gpu=True)


def _described(cluster: Cluster) -> str:
    """Its GPUs, and how they lie if that may be why a job does not fit."""
    if len(cluster.nodes) < 2 and not any(node.role for node in cluster.nodes):
        return str(cluster.gpus)
    groups = (
        f"{count} node(s) of {node.gpus}" + f" with the role {node.role}" * bool(node.role)
        for node, count in Counter(cluster.nodes).items()
    )
    return f"{cluster.gpus} ({', '.join(groups)})"


def _engines_on_gpu(job: Job, cluster: Cluster, placement: Placement, weights: int) -> int:
    """One process cannot schedule a small model's requests as fast as a large GPU answers them."""
    sized_by_hand = not _CACHE_ARGUMENTS.isdisjoint(job.engine.arguments) or job.engine.gpus > 1
    if sized_by_hand or not (placement.backend == "vllm" and placement.encoders and cluster.card_bytes and weights):
        return 1
    memory = cluster.card_bytes * (placement.engines.memory or 0)
    fitting = int(memory / max(_CARD_PER_WEIGHTS * weights, _LEAST_ENGINE_BYTES))
    return max(1, min(MOST_PER_GPU, fitting, cluster.cpus // (_CPUS_PER_ENGINE * cluster.gpus)))


def _divided(placement: Placement, count: int) -> Placement:
    if count == 1:
        return placement
    whole = placement.engines
    gpus, memory = math.floor(1000 * whole.gpus / count) / 1000, (whole.memory or 0) / count
    return replace(placement, engines=Pool(whole.least * count, whole.most * count, gpus, memory), engines_on_gpu=count)


def _share_cards(job: Job, cluster: Cluster, engines: Pool, encoders: Pool) -> tuple[Pool, Pool]:
    engine_share = job.engine.memory_share or _SHARED_ENGINE_MEMORY
    if cluster.card_bytes and not job.engine.memory_share:
        taken = encoders.least * (job.encoder.gpu_memory or _ENCODER_BYTES / cluster.card_bytes)
        engine_share = max(engine_share, round(_SHARED_MEMORY - taken, 3))
    encoder_share = job.encoder.gpu_memory or round((1 - engine_share) / encoders.least, 3)
    if encoder_share <= 0 or round(engine_share + encoder_share * encoders.least, 2) > 1:
        raise ConfigError(
            f"An engine ({engine_share:g}) and {encoders.least} encoder(s) ({encoder_share:g} each) do not fit on "
            "the GPU that they share: lower engine.gpu_memory or encoder.gpu_memory, or set encoder.mode: engine."
        )
    # Ray's fractions only place actors: one engine a card, with room for every encoder beside any of them.
    return (
        replace(engines, gpus=0.78, memory=engine_share),
        Pool(encoders.least, encoders.least, round(0.2 / encoders.least, 3), encoder_share),
    )
