"""The `engine` section of a job."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class EngineConfig:
    backend: str = "auto"  # auto, vllm, transformers, or "module:Class" for an Engine of your own
    replicas: int | tuple[int, int] | None = None  # a count or an autoscaling range; unset fills the GPUs
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    gpu_memory: float | None = None  # share of each card
    context_length: int | None = None  # unset is what the plan needs
    queue_mib: int = 1024  # embeddings that one engine may hold
    request_timeout: float = 1800.0  # seconds
    args: dict[str, Any] = field(default_factory=dict)
