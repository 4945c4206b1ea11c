"""The pictures and the random weights. Both are written once, and later calls find them."""

import math
import shutil
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

SHARD_ROWS = 500

_SMALL_TOWER = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}
_LARGE_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
_VARYING = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "linear_num_value_heads",
    "tie_word_embeddings",
)
# Qwen3.5's published sizes.
SIZES = {
    "0.8B": ((24, 1024, 3584, 8, 2, 16, True), _SMALL_TOWER),
    "9B": ((32, 4096, 12288, 16, 4, 32, False), _LARGE_TOWER),
    "27B": ((64, 5120, 17408, 24, 4, 48, False), _LARGE_TOWER),
}
_COMMON = {
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}


def text_config(size: str) -> dict[str, Any]:
    numbers = SIZES[size][0]
    kinds = ["full_attention" if layer % 4 == 3 else "linear_attention" for layer in range(numbers[0])]
    return _COMMON | dict(zip(_VARYING, numbers, strict=True)) | {"layer_types": kinds}


def write_weights(size: str, folder: Path) -> None:
    """The tokenizer stays the tests' small one, so most generated tokens decode to nothing."""
    import torch

    from tests.support.checkpoints import parts, write_checkpoint

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)

    def draw(weights: dict[str, Any], name: str, *shape: int, std: float = 1.0, mean: float = 0.0) -> None:
        weights[name] = torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(mean, std).cpu()

    text, tower = text_config(size), SIZES[size][1]
    unfinished = folder.with_name(f"{folder.name}-unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    with mock.patch.object(parts.Weights, "random", draw):
        write_checkpoint("qwen3_5", unfinished, text=text, vision=tower | {"num_position_embeddings": 2304})
    unfinished.rename(folder)


def write_pictures(folder: Path, count: int) -> None:
    shards = _shards(folder, count)
    if all(shard.exists() for shard in shards):
        return
    import pyarrow as pa
    import pyarrow.parquet as pq

    from benchmarks.photos import jpegs

    folder.mkdir(parents=True, exist_ok=True)
    files, unfinished = jpegs(len(shards) * SHARD_ROWS), folder.with_name("shard-unfinished")
    for shard in shards:
        images = list(islice(files, SHARD_ROWS))
        if not shard.exists():
            pq.write_table(pa.table({"image": images}), unfinished)
            unfinished.rename(shard)


def copy_pictures(folder: Path, count: int, target: Path) -> None:
    """Exactly this many, because a job with a limit would run as one wave."""
    import pyarrow.parquet as pq

    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    for shard in _shards(folder, count):
        if count < SHARD_ROWS:
            pq.write_table(pq.read_table(shard).slice(0, count), target / shard.name)
        else:
            (target / shard.name).hardlink_to(shard)
        count -= SHARD_ROWS


def read_pictures(folder: Path, count: int) -> list[bytes]:
    import pyarrow.parquet as pq

    return [file for shard in _shards(folder, count) for file in pq.read_table(shard)["image"].to_pylist()][:count]


def _shards(folder: Path, count: int) -> list[Path]:
    return [folder / f"{number:05}.parquet" for number in range(math.ceil(count / SHARD_ROWS))]
