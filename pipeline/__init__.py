"""mmpipe: batch multimodal inference on Ray."""

__version__ = "0.1.0"
