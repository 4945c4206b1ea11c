"""Transformers' own towers behind one interface: the peer in benchmarks, and the reference in tests."""

import re
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image
from torch import nn

from pipeline.models.pixels import resize_with_pillow
from pipeline.records import Prepared

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


class Stock(nn.Module):
    """`config` is a checkpoint's config.json. `forward(*inputs(items))` returns [rows, hidden]."""

    renames: tuple[tuple[str, str], ...] = ()  # from this module's weight names to a checkpoint's
    mean = std = (0.5, 0.5, 0.5)

    def __init__(self, config: dict) -> None:
        super().__init__()
        self.config = config
        self.hidden_size = config.get("text_config", config)["hidden_size"]

    def stored(self) -> dict[str, tuple[list[torch.Tensor], torch.Size]]:
        """For each weight of a checkpoint: the views of this module that it holds in turn, and its shape."""
        views = {}
        for name, weight in self.named_parameters():
            for pattern, replacement in self.renames:
                name = re.sub(pattern, replacement, name)
            views[name] = [weight.data], weight.shape
        return views

    def export(self) -> dict[str, torch.Tensor]:
        return {
            name: torch.cat([view.flatten() for view in views]).view(shape)
            for name, (views, shape) in self.stored().items()
        }

    def restore(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, (views, _) in self.stored().items():
            for view, part in zip(views, tensors[name].chunk(len(views)), strict=True):
                view.copy_(part.reshape(view.shape))

    def randomise(self) -> None:
        """Every weight matters, biases and norms included, and is exact in bfloat16."""
        for name, weight in self.named_parameters():
            if weight.ndim == 1:
                weight.data.normal_(1.0 if name.endswith("weight") else 0.0, 0.1)
            else:
                weight.data.normal_(0.0, 0.5 if "pos" in name else weight[0].numel() ** -0.5)
            weight.data.copy_(weight.data.bfloat16())

    def cast(self, dtype: torch.dtype) -> "Stock":
        """As `from_pretrained` does, this leaves the rotary buffers at full precision."""
        for weight in self.parameters():
            weight.data = weight.data.to(dtype)
        return self

    def normalise(self, pixels: np.ndarray) -> torch.Tensor:
        weight = next(self.parameters())
        mean, std = torch.tensor([self.mean, self.std], device=weight.device)
        return ((torch.tensor(pixels, device=weight.device) / 255 - mean) / std).to(weight.dtype)


class Tiled(Stock):
    def inputs(self, items: list[Prepared]) -> tuple:
        tiles = self.normalise(np.concatenate([item.data for item in items]))
        return (tiles.permute(0, 3, 1, 2).contiguous(),)


class SmolVLM(Tiled):
    renames = (("^", "model."),)

    def __init__(self, config: dict) -> None:
        from transformers.models.idefics3 import modeling_idefics3 as stock

        super().__init__(config)
        vision = stock.Idefics3VisionConfig(**config["vision_config"], attn_implementation="sdpa")
        self.vision_model = stock.Idefics3VisionTransformer(vision)
        self.connector = stock.Idefics3Connector(
            SimpleNamespace(vision_config=vision, text_config=self, scale_factor=config["scale_factor"])
        )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.connector(self.vision_model(pixels).last_hidden_state).flatten(0, 1)


class Llama4(Tiled):
    def __init__(self, config: dict) -> None:
        from transformers.models.llama4 import modeling_llama4 as stock

        super().__init__(config)
        vision = stock.Llama4VisionConfig(**config["vision_config"], attn_implementation="sdpa")
        self.vision_model = stock.Llama4VisionModel(vision)
        self.multi_modal_projector = stock.Llama4MultiModalProjector(
            SimpleNamespace(vision_config=vision, text_config=self)
        )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.multi_modal_projector(self.vision_model(pixels).last_hidden_state).flatten(0, 1)


class Qwen(Stock):
    def inputs(self, items: list[Prepared]) -> tuple:
        side, patches = self.visual.patch_size, []
        for item in items:
            _, height, width = item.grid
            squares = self.normalise(item.data).view(height // 2, 2, side, width // 2, 2, side, 3)
            frame = squares.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 1, side, side)
            patches.append(frame.repeat(1, 1, 2, 1, 1).flatten(1))
        return torch.cat(patches), torch.tensor([item.grid for item in items], device=patches[0].device)

    def forward(self, patches: torch.Tensor, grids: torch.Tensor) -> torch.Tensor:
        output = self.visual(patches, grids)
        taps = output.get("deepstack_features")
        return torch.cat([output.pooler_output, *taps], dim=1) if taps else output.pooler_output


class Qwen35(Qwen):
    renames = (("^", "model."),)

    def __init__(self, config: dict) -> None:
        from transformers.models.qwen3_5 import modeling_qwen3_5 as stock

        super().__init__(config)
        vision = stock.Qwen3_5VisionConfig(**config["vision_config"], attn_implementation="sdpa")
        self.visual = stock.Qwen3_5VisionModel(vision)


class Qwen3VL(Qwen):
    renames = (("^", "model."),)

    def __init__(self, config: dict) -> None:
        from transformers.models.qwen3_vl import modeling_qwen3_vl as stock

        super().__init__(config)
        vision = stock.Qwen3VLVisionConfig(**config["vision_config"], attn_implementation="sdpa")
        self.visual = stock.Qwen3VLVisionModel(vision)


class Qwen25VL(Qwen):
    mean, std = CLIP_MEAN, CLIP_STD

    def __init__(self, config: dict) -> None:
        from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as stock

        super().__init__(config)
        vision = stock.Qwen2_5_VLVisionConfig(**config["vision_config"], attn_implementation="sdpa")
        self.visual = stock.Qwen2_5_VisionTransformerPretrainedModel(vision)


class KimiVL(Stock):
    """Transformers has no Kimi-VL, but its Kimi K2.5 tower is the same on still images."""

    renames = (
        (r"tower\.layers", "tower.encoder.blocks"),
        (r"tower\.final_layernorm", "tower.encoder.final_layernorm"),
        (r"pos_emb\.position_embeddings", "pos_emb.weight"),
        (r"\.(norm|fc)1", r".\g<1>0"),
        (r"\.(norm|fc)2", r".\g<1>1"),
        (r"attn\.proj", "wo"),
        ("in_proj", "linear_1"),
        ("out_proj", "linear_2"),
    )

    def __init__(self, config: dict) -> None:
        from transformers.models.kimi_k25 import modeling_kimi_k25 as stock

        super().__init__(config)
        settings = {key.removeprefix("init_"): value for key, value in config["vision_config"].items()}
        self.vision = stock.Kimi_K25VisionConfig(**settings, attn_implementation="sdpa")
        self.vision_tower = stock.Kimi_K25VisionModel(self.vision)
        self.multi_modal_projector = stock.Kimi_K25MultimodalProjection(
            SimpleNamespace(
                vision_config=self.vision,
                text_config=self,
                projection_hidden_size=self.vision.hidden_size,
                projection_layer_norm_eps=1e-5,
            )
        )

    def stored(self) -> dict[str, tuple[list[torch.Tensor], torch.Size]]:
        """A checkpoint fuses q, k and v, and keeps each rotated pair together."""
        views = super().stored()
        for name in [name for name in views if "q_proj" in name]:
            q, k, v = (views.pop(name.replace("q_proj", f"{part}_proj"))[0][0] for part in "qkv")
            paired = [x.unflatten(0, (self.vision.num_attention_heads, 2, -1)).transpose(1, 2) for x in (q, k)]
            views[name.replace("attn.q_proj", "wqkv")] = [*paired, v], torch.Size([3 * len(v), *v.shape[1:]])
        return views

    def inputs(self, items: list[Prepared]) -> tuple:
        side, patches = self.vision.patch_size, []
        for item in items:
            squares = self.normalise(item.data).view(item.grid[0], side, item.grid[1], side, 3)
            patches.append(squares.permute(0, 2, 4, 1, 3).flatten(0, 1))
        return torch.cat(patches), torch.tensor([(1, *item.grid) for item in items], device=patches[0].device)

    def forward(self, patches: torch.Tensor, grids: torch.Tensor) -> torch.Tensor:
        return self.multi_modal_projector(self.vision_tower(patches, grids).pooler_output).flatten(0, 1)


class Inkling(Stock):
    renames = (
        (r"^visual\.encoder_layers\.(\d+)\.projection", r"visual.layers.linear_\1"),
        (r"^visual\.encoder_layers\.(\d+)\.layer_norm", r"visual.layers.norm_\1"),
        (r"^audio\.embed_audio_tokens\.embed_audio_tokens", "audio.encoder"),
        (r"^audio\.norm", "audio.final_norm"),
        ("^", "model."),
    )
    mean, std = CLIP_MEAN, CLIP_STD

    def __init__(self, config: dict) -> None:
        from transformers.models.inkling import modeling_inkling as stock

        super().__init__(config)
        width = {"text_hidden_size": self.hidden_size}
        self.visual = stock.InklingVisionModel(stock.InklingVisionConfig(**config["vision_config"] | width))
        self.audio = stock.InklingAudioModel(stock.InklingAudioConfig(**config["audio_config"] | width))

    def inputs(self, items: list[Prepared]) -> tuple:
        if items[0].kind == "audio":
            levels = np.concatenate([item.data for item in items])
            return (torch.tensor(levels, dtype=torch.long, device=self.audio.device),)
        side, patches = self.visual.config.patch_size, []
        for item in items:
            (rows, columns), (height, width) = item.grid, item.enlarged or item.data.shape[:2]
            image = resize_with_pillow(item.data, height, width, Image.Resampling.LANCZOS)
            margins = (0, rows * side - height), (0, columns * side - width), (0, 0)
            padded = self.normalise(np.pad(image.astype(np.int16), margins, constant_values=-1))
            patches.append(padded.view(rows, side, columns, side, 3).transpose(1, 2).flatten(0, 1))
        return (torch.cat(patches)[:, None].repeat(1, 2, 1, 1, 1),)

    def forward(self, media: torch.Tensor) -> torch.Tensor:
        tower = self.visual if media.is_floating_point() else self.audio
        return tower(media).last_hidden_state.view(-1, self.hidden_size)


STOCK = {
    "smolvlm": SmolVLM,
    "qwen3_5": Qwen35,
    "qwen3_vl": Qwen3VL,
    "qwen2_5_vl": Qwen25VL,
    "llama4": Llama4,
    "kimi_vl": KimiVL,
    "inkling": Inkling,
}
