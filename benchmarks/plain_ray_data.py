"""The peer of the encoder pass: a plain Ray Data job with Qwen3.5's stock processor and tower, tuned by hand.

Actors run the processor and ship 16-bit patches. The stock tower waits on the host, so with cores to spare two
actors share the card, and each has two threads.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import torch
from torchvision.io import decode_jpeg

BATCH = 32


class Preprocess:
    def __init__(self, model: Path) -> None:
        from transformers import AutoImageProcessor

        self.processor = AutoImageProcessor.from_pretrained(model)

    def __call__(self, batch: dict[str, Any]) -> pa.Table:
        """One row, which Ray passes on without converting it."""
        images = [decode_jpeg(torch.frombuffer(bytearray(data), dtype=torch.uint8)) for data in batch["image"]]
        inputs = self.processor(images, return_tensors="pt")
        patches = inputs["pixel_values"].bfloat16().view(torch.int16).numpy().ravel()
        row = pa.LargeListArray.from_arrays([0, len(patches)], patches)
        return pa.table({"patches": row, "grids": [inputs["image_grid_thw"].tolist()]})


class Encode:
    def __init__(self, model: Path, device: str) -> None:
        from transformers import AutoModelForImageTextToText

        loaded = AutoModelForImageTextToText.from_pretrained(
            model, dtype=torch.bfloat16, attn_implementation="sdpa", use_kernels=False
        )
        self.tower, self.device = loaded.model.visual.to(device), device

    @torch.inference_mode()
    def __call__(self, batch: pa.Table) -> dict[str, Any]:
        grids = torch.tensor(batch["grids"][0].as_py())
        patches = torch.from_numpy(batch["patches"][0].values.to_numpy()).view(torch.bfloat16)
        patches = patches.view(int(grids.prod(1).sum()), -1).to(self.device)
        self.tower(patches, grids.to(self.device)).pooler_output.cpu()
        return {"images": np.array([len(grids)])}


def encode(model: Path, images: pa.Table, cores: int, gpus: int) -> Iterator[int]:
    """The size of each batch, as it finishes. The embeddings reach the host's memory and go no further."""
    ray.data.DataContext.get_current().target_max_block_size = 1  # a batch is a block
    towers = 2 if cores >= 8 else 1
    blocks = [images.take(np.arange(start, min(start + BATCH, len(images)))) for start in range(0, len(images), BATCH)]
    dataset = ray.data.from_blocks(blocks).map_batches(
        Preprocess,
        fn_constructor_args=(model,),
        batch_size=None,
        compute=ray.data.ActorPoolStrategy(size=cores - cores // 8),
    )
    dataset = dataset.map_batches(
        Encode,
        fn_constructor_args=(model, "cuda" if gpus else "cpu"),
        batch_size=1,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(
            size=towers,
            max_concurrent_calls_per_actor=2,
            max_tasks_in_flight_per_actor=8,
            enable_true_multi_threading=True,
        ),
        num_gpus=gpus / towers,
        num_cpus=0,
    )
    for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
        yield int(batch["images"].sum())
