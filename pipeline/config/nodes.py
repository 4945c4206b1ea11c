"""What a cluster can tell mmpipe about its nodes. The Kubernetes manifests say all of it."""

import os
import re

from pipeline.errors import ConfigError

# Open-source Ray does not tell a driver how far its autoscaler can go.
GPU_NODES = "MMPIPE_GPU_NODES"

# By default a busy node kills a worker that has idled for a second, and its successor imports torch again.
NODE_SETTINGS = {"RAY_idle_worker_killing_time_threshold_ms": "30000"}

# A node labelled head, encoder or engine is kept for that, and one without the label takes anything.
ROLE_LABEL = "mmpipe/role"
KEPT_OFF = {"readers": ("head",), "encoders": ("head", "engine"), "engines": ("head", "encoder")}


def nodes_for(stage: str) -> dict[str, str]:
    """As a Ray label selector."""
    return {ROLE_LABEL: f"!in({','.join(KEPT_OFF[stage])})"}


def declared_groups() -> list[tuple[int, int]]:
    """GPUs a node, and the most nodes, of each group in the variable."""
    text = os.environ.get(GPU_NODES, "").strip()
    groups = []
    for group in text.split(",") if text else ():
        if not (match := re.fullmatch(r"([1-9][0-9]*)x([1-9][0-9]*)", group.strip())):
            raise ConfigError(f"{GPU_NODES} must list groups as NODESxGPUS, such as 3x8,2x1, not {text!r}.")
        groups.append((int(match[2]), int(match[1])))
    return groups
