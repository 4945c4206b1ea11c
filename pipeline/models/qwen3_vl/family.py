"""Qwen3-VL, dense and MoE."""

from typing import Any, Literal

from pipeline.models.qwen.family import Qwen


class Qwen3VL(Qwen):
    """A token of an embedding holds the tower's output and then each DeepStack tap's, side by side."""

    name = "qwen3_vl"
    was_generic = pairs_frames = True

    @property
    def embedding_width(self) -> int:
        return self.hidden_size * (1 + len(tapped_blocks(self.checkpoint.config)))

    def vllm_arguments(self, device: Literal["cpu", "gpu"]) -> dict[str, Any]:
        # vLLM would take a compiled graph from its cache that a text-only run had traced without the taps.
        return {"additional_config": {"mmpipe_deepstack": True}}


def tapped_blocks(config: dict[str, Any]) -> list[int]:
    """The tower's blocks whose outputs are added after the language model's first layers, one for each."""
    return config["vision_config"].get("deepstack_visual_indexes", [8, 16, 24])
