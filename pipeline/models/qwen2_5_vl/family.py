"""Qwen2.5-VL, and the many OCR models that are tuned from it."""

from pipeline.models.qwen.family import Qwen


class Qwen25VL(Qwen):
    name = "qwen2_5_vl"
    was_generic = True
    patch_size = 14
