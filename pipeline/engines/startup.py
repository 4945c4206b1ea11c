"""Helpers that the engines share before they start."""

from __future__ import annotations

import difflib
import importlib.util
import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.errors import ConfigError

if TYPE_CHECKING:
    from collections.abc import Collection

    from pipeline.engines.base import EngineSpec
    from pipeline.models.base import Family


def refuse_unknown_arguments(spec: EngineSpec, known: Collection[str]) -> None:
    for name in spec.config.arguments:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
            hint = f": the nearest is {near[0]!r}" if near else ""
            raise ConfigError(f"engine.args.{name} is not an argument of the {spec.backend} engine{hint}.")


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:1000]


def family_module(family: Family, name: str) -> str | None:
    """The module of that name beside the family's class, or beside a class that it extends."""
    for ancestor in type(family).__mro__:
        package = ancestor.__module__.rpartition(".")[0]
        if package and importlib.util.find_spec(f"{package}.{name}"):
            return f"{package}.{name}"
    return None


def cpu_threads(spec: EngineSpec) -> int:
    """Threads for one rank on a CPU: an equal share of the cores, unless the user chose a number."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    set_by_ray = chosen == "1" and ray_actor_id() is not None
    if chosen.isdigit() and not set_by_ray:
        return max(1, int(chosen))
    replicas = spec.config.replicas or 1
    ranks = spec.config.gpus * (replicas[1] if isinstance(replicas, tuple) else replicas)
    return max(1, usable_cores() // ranks)


def ray_actor_id() -> str | None:
    ray = sys.modules.get("ray")
    return ray.get_runtime_context().get_actor_id() if ray and ray.is_initialized() else None


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no control group, or one whose quota is "max"
        return cores
