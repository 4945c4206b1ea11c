"""Qwen3.5, dense and MoE."""

from pipeline.config.model import ModelConfig
from pipeline.models.base import DEFAULT_MAX_PIXELS
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.qwen.family import Qwen


class Qwen35(Qwen):
    name = "qwen3_5"
    pairs_frames = True
    image_mean = image_std = (0.5,) * 3
    stock_pixels = 256 * 256, DEFAULT_MAX_PIXELS

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        super().__init__(checkpoint, config)
        # vLLM's CPU kernels for linear attention take nothing else.
        self.needs_bfloat16_on_cpu = "linear_attention" in self.text_config.get("layer_types", ["linear_attention"])
