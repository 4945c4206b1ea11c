"""PEFT adapters as vLLM takes them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import ConfigError

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_MOST_IN_ONE_BATCH = 8


def engine_arguments(folders: Sequence[str], device: str) -> dict[str, Any]:
    if not folders:
        return {}
    # vLLM's CPU kernels give a request without an adapter the last slot's, so that slot must stay empty.
    slots = len(folders) + 1 if device == "cpu" else min(len(folders), _MOST_IN_ONE_BATCH)
    return {
        "enable_lora": True,
        "max_lora_rank": max(map(_rank_to_allocate, folders)),
        "max_loras": slots,
        "max_cpu_loras": max(slots, len(folders)),
    }


def _rank_to_allocate(folder: str) -> int:
    config = json.loads((Path(folder) / "adapter_config.json").read_text())
    needed = max([config["r"], *(config.get("rank_pattern") or {}).values()])
    if needed > _RANKS[-1]:
        raise ConfigError(
            f"The adapter in {folder} has rank {needed} and vLLM takes up to {_RANKS[-1]}: merge it into the model."
        )
    return next(rank for rank in _RANKS if rank >= needed)


def is_untrained(folder: str) -> bool:
    """PEFT starts an adapter with zeros, so that it changes nothing."""
    from safetensors.torch import load_file

    weights = load_file(Path(folder) / "adapter_model.safetensors")
    return not any(tensor.any() for name, tensor in weights.items() if "lora_B" in name)


def requests(folders: Mapping[str, str]) -> dict[str, Any]:
    from vllm.lora.request import LoRARequest

    return {
        name: LoRARequest(lora_name=name, lora_int_id=number, lora_path=folder)
        for number, (name, folder) in enumerate(folders.items(), start=1)
    }
