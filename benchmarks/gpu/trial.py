"""What every side is given: the model, the pictures, the prompts and the engine's settings."""

import io
import os
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.gpu.inputs import read_pictures
from benchmarks.gpu.workloads import CHOICES, WORKLOADS, Workload
from pipeline.config.engine import EngineConfig
from pipeline.config.job import Job
from pipeline.config.jobfile import parse_setting
from pipeline.config.overrides import job_with_overrides
from pipeline.engines.base import EngineSpec
from pipeline.engines.vllm import settings
from pipeline.models import open_family
from pipeline.models.base import Family
from pipeline.records import SLOT, MediaInfo

Line = dict[str, Any]  # one result, as JSON values

WARM_UP_PICTURES = 64
_LARGEST = MediaInfo("", "image", 768, 768)
_STEP_TOKENS = 16_384  # offline vLLM's default on an H100. The server and ray.data.llm would take fewer
_CHOICES_IN_FLIGHT = 512  # several steps' worth of prompts


@dataclass(frozen=True)
class Trial:
    model: str
    keep: Path
    gpus: int  # that are visible
    rows: dict[str, int]  # pictures, by workload
    overrides: list[str]  # KEY=VALUE
    engine_args: dict[str, Any]
    peer_args: dict[str, Any]
    seconds: float  # of answers, after which a peer is sent no more
    front_ends: int
    ray_rows: int
    tower_rate: float | None = None  # pictures a second, once that side has run
    started: float = field(default_factory=time.time)  # when the side's process was

    @property
    def workloads(self) -> list[Workload]:
        return [workload for name, workload in WORKLOADS.items() if name in self.rows]

    @property
    def device(self) -> Any:
        return "gpu" if self.gpus else "cpu"

    def job(self, workload: Workload) -> dict[str, Any]:
        """The arguments of `pipeline.run`."""
        return {
            "job": {"engine": {"args": self.engine_args}, "tasks": workload.tasks},
            "model": self.model,
            "input": self.keep / "input",
            "output": self.keep / "output",
            "set": dict(map(parse_setting, self.overrides)),
        }

    @cached_property
    def resolved(self) -> Job:
        return job_with_overrides(**self.job(WORKLOADS["choice"]))

    @cached_property
    def family(self) -> Family:
        assert self.resolved.model
        return open_family(self.resolved.model)

    def pictures(self, count: int) -> list[bytes]:
        return read_pictures(self.keep / "pictures", count)

    def chat(self, question: str) -> tuple[int, ...]:
        parts = [{"type": "image"}, {"type": "text", "text": question}]
        return self.family.encode_chat([{"role": "user", "content": parts}])

    def prompts(self, workload: Workload) -> list[list[int]]:
        """The tokens of each question, as stock vLLM takes them."""
        image = self.family.placeholder("image")
        chats = map(self.chat, workload.questions)
        return [[part for token in chat for part in (image if token == SLOT else (token,))] for chat in chats]

    def sampling(self, workload: Workload) -> dict[str, Any]:
        """A choice is read from the log-probabilities of the tokens at which the two part, as mmpipe reads it."""
        sampling = {"temperature": 0.0, "max_tokens": workload.tokens}
        if workload.tokens > 1:
            return sampling
        steps = zip(*self.family.encode_choices(CHOICES), strict=False)
        return sampling | {"logprob_token_ids": next(list(step) for step in steps if len(set(step)) > 1)}

    @cached_property
    def spec(self) -> EngineSpec:
        media = len(self.family.layout(_LARGEST).token_ids)
        text = max(sum(len(self.chat(text)) for text in load.questions) + load.tokens for load in self.workloads)
        config = EngineConfig(args=self.engine_args | self.peer_args)
        # Without primers a hybrid model's prefix cache finds next to nothing in these prompts, and only slows them.
        return EngineSpec(config, "vllm", self.device, False, media + text, 1, media, shares_prefixes=False)

    @cached_property
    def stock_arguments(self) -> dict[str, Any]:
        """All that mmpipe would set for stock vLLM, its tuning included. The memory share stays vLLM's own."""
        arguments = settings.engine_arguments(self.family, self.spec)
        if self.gpus:
            arguments.setdefault("max_num_batched_tokens", _STEP_TOKENS)
        if "gpu_memory_utilization" not in self.spec.config.arguments:
            arguments.pop("gpu_memory_utilization", None)
        return arguments

    def set_up_stock(self) -> Line:
        """Call it before vLLM is imported. Returns what each of a peer's lines says of its engine."""
        if self.device == "cpu":
            os.environ.update(settings.environment(self.spec))
        return {"gpus": self.spec.config.gpus, "arguments": self.stock_arguments}

    def batch(self, workload: Workload) -> int:
        """The answers that a peer's engine may have under way across steps."""
        return self.stock_arguments["max_num_seqs"] if workload.tokens > 1 else 0

    def in_flight(self, workload: Workload) -> int:
        return self.batch(workload) * 5 // 4 or _CHOICES_IN_FLIGHT


def info_of(file: bytes) -> MediaInfo:
    return MediaInfo("", "image", *Image.open(io.BytesIO(file)).size)
