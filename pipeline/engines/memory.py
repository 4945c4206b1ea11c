"""What a language model takes of a GPU's memory, estimated from its checkpoint's configuration."""

from __future__ import annotations

import subprocess
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.models.base import Family


def weight_bytes(family: Family) -> int:
    """As the checkpoint's index states it, or else as a dense model of its width and depth would have."""
    if stated := family.checkpoint.read_json("model.safetensors.index.json").get("metadata", {}).get("total_size"):
        return int(stated)
    text = family.text_config
    width = text.get("hidden_size", 4096)
    inner = text.get("intermediate_size")
    layer = 4 * width * width + 3 * width * (inner if isinstance(inner, int) else 4 * width)
    return 2 * (text.get("num_hidden_layers", 32) * layer + 2 * text.get("vocab_size", 0) * width)


@cache
def card_bytes() -> int | None:
    """The memory of this node's smallest NVIDIA GPU, found without starting CUDA. None if there is no such GPU."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        return min(map(int, subprocess.run(query, capture_output=True, check=True, timeout=60).stdout.split())) << 20
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
