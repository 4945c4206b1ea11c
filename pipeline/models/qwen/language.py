"""A Qwen language model in transformers."""

from collections.abc import Sequence

import torch

from pipeline.engines.requests import Placed
from pipeline.engines.transformers.language import LanguageModel


class Language(LanguageModel):
    towers = ("model.visual",)

    def positions(self, length: int, placed: Sequence[Placed]) -> torch.Tensor:
        """M-RoPE: an image's tokens get (frame, row, column), and text resumes after the longest axis."""
        merge = self.model.config.vision_config.spatial_merge_size
        pieces = []
        done = position = 0
        for item in placed:
            text = item.offset - done
            pieces.append(torch.arange(position, position + text).expand(3, -1))
            frames, height, width = item.grid
            axes = (frames, height // merge, width // merge)
            pieces.append(torch.cartesian_prod(*map(torch.arange, axes)).T + position + text)
            done = item.offset + len(item.is_embedded)
            position += text + max(axes)
        pieces.append(torch.arange(position, position + length - done).expand(3, -1))
        return torch.cat(pieces, dim=1)
