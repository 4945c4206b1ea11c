"""PEFT adapters as vLLM takes them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import ConfigError

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_MOST_IN_ONE_BATCH = 8

# vLLM refuses some of these, and silently gives other answers than PEFT with the rest.
_UNSUPPORTED = ("use_dora", "modules_to_save", "rank_pattern", "alpha_pattern", "alora_invocation_tokens")


def engine_arguments(folders: Sequence[str]) -> dict[str, Any]:
    if not folders:
        return {}
    return {
        "enable_lora": True,
        "max_lora_rank": max(map(_rank_to_allocate, folders)),
        "max_loras": min(len(folders), _MOST_IN_ONE_BATCH),
        "max_cpu_loras": len(folders),
    }


def _rank_to_allocate(folder: str) -> int:
    config = json.loads((Path(folder) / "adapter_config.json").read_text())
    used = [name for name in _UNSUPPORTED if config.get(name)]
    if config["r"] > _RANKS[-1]:
        used.append(f"a rank above {_RANKS[-1]}")
    if used:
        raise ConfigError(
            f"The adapter in {folder} uses {used[0]}, which vLLM cannot apply: "
            "merge it into the model, or set engine.backend to transformers."
        )
    return next(rank for rank in _RANKS if rank >= config["r"])


def requests(folders: Mapping[str, str]) -> dict[str, Any]:
    from vllm.lora.request import LoRARequest

    return {
        name: LoRARequest(lora_name=name, lora_int_id=number, lora_path=folder)
        for number, (name, folder) in enumerate(folders.items(), start=1)
    }
