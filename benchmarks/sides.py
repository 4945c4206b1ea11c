"""The sides of the end-to-end benchmark. Each answers the rows in a folder, and returns their texts and lengths."""

import hashlib
import io
import math
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

import pipeline
from pipeline.config.model import ModelConfig
from pipeline.models import open_family
from pipeline.models.base import Family
from pipeline.records import MediaInfo
from pipeline.runners.cluster import vllm_build

Answers = list[tuple[str, int]]

BLOCK = 32  # the least on a CPU. With its default of 128, a small image never fills a block of the prefix cache.
TEXT_TOKENS = 32
LARGEST = MediaInfo("", "image", 768, 768)
# What mmpipe sets for its own engine on a CPU.
CPU_ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))),
}


@dataclass(frozen=True)
class Trial:
    folder: Path
    model: str
    max_tiles: int | None
    max_tokens: int
    tensor_parallel: int
    cached_images: int  # that each cache may hold; 0 leaves the defaults

    @cached_property
    def family(self) -> Family:
        return open_family(ModelConfig(self.model, max_tiles=self.max_tiles))

    @property
    def on_cpu(self) -> bool:
        return vllm_build() == "cpu"

    @property
    def image_tokens(self) -> int:
        return len(self.family.layout(LARGEST).token_ids)

    @property
    def context(self) -> int:
        return BLOCK * math.ceil((self.image_tokens + TEXT_TOKENS + self.max_tokens) / BLOCK)

    def engine_arguments(self, image_bytes: int) -> dict[str, Any]:
        """`image_bytes` is what one image takes in the processor's cache."""
        arguments: dict[str, Any] = {"block_size": BLOCK} if self.on_cpu else {}
        if self.cached_images:
            arguments |= {
                "num_gpu_blocks_override": 1 + self.cached_images * self.context // BLOCK,
                "max_num_batched_tokens": self.cached_images * self.image_tokens,  # also sizes the encoder cache
                "mm_processor_cache_gb": self.cached_images * image_bytes / 2**30,
            }
        return arguments

    def stock_arguments(self) -> dict[str, Any]:
        """As an expert would: prefix caching, a short context, and on a CPU no profiling or compiling."""
        pixels = self.family.prepare(np.zeros((LARGEST.height, LARGEST.width, 3), np.uint8), LARGEST).data.size
        on_cpu = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 30, "skip_mm_profiling": True}
        return (on_cpu if self.on_cpu else {}) | {
            "dtype": self.family.resolve_dtype("cpu" if self.on_cpu else "gpu"),
            "tensor_parallel_size": self.tensor_parallel,
            "max_model_len": self.context,
            "enable_prefix_caching": True,
            "limit_mm_per_prompt": {"image": 1},
            "mm_processor_kwargs": dict(self.family.processor_kwargs),
            **self.engine_arguments(5 * pixels),  # float32, and a mask
        }

    def rows(self) -> list[dict[str, Any]]:
        """With each question in the chat template, and each image's id."""
        from transformers import AutoProcessor

        processor = AutoProcessor.from_pretrained(self.model)
        rows = pq.read_table(self.folder / "in").to_pylist()
        for row in rows:
            turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["prompt"]}]}
            row["prompt"] = processor.apply_chat_template([turn], add_generation_prompt=True)
            row["id"] = hashlib.sha256(row["image"]).hexdigest()
        return rows


def mmpipe(trial: Trial) -> Answers:
    embedding = 4 * trial.image_tokens * trial.family.hidden_size
    job = {
        "model": {"name": trial.model, "max_tiles": trial.max_tiles},
        "encoder": {"cache_mib": trial.cached_images * embedding >> 20} if trial.cached_images else {},
        "engine": {"backend": "vllm", "tensor_parallel": trial.tensor_parallel},
        "tasks": {"answer": {"max_tokens": trial.max_tokens}},
    }
    out = trial.folder / "out"
    arguments = {"engine.args": trial.engine_arguments(embedding)}
    summary = pipeline.run(job, input=trial.folder / "in", output=out, set=arguments)
    if summary.rows_failed:
        raise SystemExit(f"{summary.rows_failed} rows failed")
    return [(row["answer"], row["answer_info"]["completion_tokens"]) for row in pq.read_table(out).to_pylist()]


def vllm(trial: Trial, by_hand: bool = False) -> Answers:
    """One offline batch, with media ids."""
    os.environ.update((CPU_ENVIRONMENT if trial.on_cpu else {}) | dict(os.environ))
    from vllm import LLM, SamplingParams

    rows = trial.rows()
    names = [(row["id"], row["prompt"] if by_hand else at) for at, row in enumerate(rows)]
    asked = dict(zip(names, rows, strict=True))
    order = sorted(asked) if by_hand else names
    prompts = [
        {
            "prompt": row["prompt"],
            "multi_modal_data": {"image": Image.open(io.BytesIO(row["image"]))},
            "multi_modal_uuids": {"image": row["id"]},
        }
        for row in map(asked.__getitem__, order)
    ]
    sampling = SamplingParams(temperature=0, max_tokens=trial.max_tokens)
    results = LLM(trial.model, **trial.stock_arguments()).generate(prompts, sampling, use_tqdm=False)
    outputs = {name: result.outputs[0] for name, result in zip(order, results, strict=True)}
    return [(outputs[name].text.strip(), len(outputs[name].token_ids)) for name in names]


def vllm_by_hand(trial: Trial) -> Answers:
    """The same, on input that was deduped and sorted by image."""
    return vllm(trial, by_hand=True)


def ray_data_llm(trial: Trial) -> Answers:
    """Its engine stage alone, with media ids: the other stages would only take cores from it."""
    os.environ.update((CPU_ENVIRONMENT if trial.on_cpu else {}) | dict(os.environ))
    import ray
    from ray.data.llm import build_processor, vLLMEngineProcessorConfig

    ray.init(include_dashboard=False)
    config = vLLMEngineProcessorConfig(
        model_source=trial.model,
        engine_kwargs=trial.stock_arguments(),
        placement_group_config={"bundles": [{"CPU": 1, "GPU": 0}]} if trial.on_cpu else None,
        log_engine_metrics=False,
        chat_template_stage=False,
        tokenize_stage=False,
        detokenize_stage=False,
    )
    sampling = {"temperature": 0, "max_tokens": trial.max_tokens}
    processor = build_processor(
        config,
        preprocess=lambda row: {
            "prompt": row["prompt"],
            "multimodal_data": {"image": Image.open(io.BytesIO(row["image"])).convert("RGB")},
            "multimodal_uuids": {"image": row["id"]},
            "sampling_params": sampling,
        },
        postprocess=lambda row: {"at": row["at"], "text": row["generated_text"], "size": row["num_generated_tokens"]},
    )
    rows = ray.data.from_items([row | {"at": at} for at, row in enumerate(trial.rows())])
    return [(row["text"].strip(), row["size"]) for row in sorted(processor(rows).take_all(), key=lambda row: row["at"])]


SIDES = {side.__name__: side for side in (mmpipe, vllm, vllm_by_hand, ray_data_llm)}
