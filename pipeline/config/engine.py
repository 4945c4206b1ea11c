"""The `engine` section of a job."""

import re
from dataclasses import dataclass
from typing import Any

from pipeline.config.fields import setting
from pipeline.errors import ConfigError

BACKENDS = {
    "vllm": "pipeline.engines.vllm.engine:VllmEngine",
    "transformers": "pipeline.engines.transformers.engine:TransformersEngine",
}
NO_ENGINE = "none"  # what a job gets that asks only for embeddings
LEAST_QUEUE_MIB = 1024  # by default
MOST_PER_GPU = 3

_SHORT_NAMES = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "dcp": "decode_context_parallel_size",
}

# An argument, the setting that means the same, and that setting's default.
_SYNONYMS = (
    ("tensor_parallel_size", "tensor_parallel", 1),
    ("pipeline_parallel_size", "pipeline_parallel", 1),
    ("max_model_len", "context_length", None),
    ("gpu_memory_utilization", "gpu_memory", None),
)

# Keys and prompts are made from the `model` section, so the engine may not be pointed elsewhere.
_RESERVED = {"model": "model.name", "revision": "model.revision", "default_mm_loras": "model.lora"}

_CHANGE_ANSWERS = frozenset(
    {
        "code_revision",
        "disable_sliding_window",
        "generation_config",
        "hf_config_path",
        "hf_overrides",
        "kv_cache_dtype",
        "kv_cache_dtype_skip_layers",
        "kv_sharing_fast_prefill",
        "logits_processors",
        "logprobs_mode",
        "lora_target_modules",
        "masked_token_ids",
        "media_io_kwargs",
        "mm_encoder_attn_dtype",
        "mm_processor_kwargs",
        "model_class_overrides",
        "model_weights",
        "override_generation_config",
        "quantization",
        "quantization_config",
        "watermark",
        "watermark_config",
    }
)


def check_replicas(replicas: int | tuple[int, int] | None, section: str) -> None:
    low, high = replicas if isinstance(replicas, tuple) else (1, replicas)
    if high is not None and not 1 <= low <= high:
        raise ConfigError(f"{section}.replicas must be 1 or more, or a rising [min, max] pair.")


@dataclass(frozen=True)
class EngineConfig:
    backend: str = setting("auto", "nothing")
    """What runs the language model: `auto`, `vllm`, `transformers`, or `module:Class` for an engine of your own."""
    replicas: int | tuple[int, int] | None = setting(None, "nothing")
    """How many engines to run, or `[min, max]` to autoscale, where the default is as many as fill the GPUs."""
    tensor_parallel: int = setting(1, "nothing", ge=1)
    """How many GPUs each layer of the model is split across."""
    pipeline_parallel: int = setting(1, "nothing", ge=1)
    """How many groups of GPUs the model's layers are divided among."""
    gpu_memory: float | None = setting(None, "nothing")
    """The share of each GPU's memory that an engine may use, which is chosen for you when it is not set."""
    per_gpu: int | None = setting(None, "nothing")
    """How many engines share each GPU, where the default follows from the sizes of the model and the GPU."""
    fp8: bool = setting(False, "answers")
    """Quantise the language model to 8-bit floating point as it loads."""
    context_length: int | None = setting(None, "index", ge=1)
    """The most tokens that a prompt and its answer may take together, where the default is what the job needs."""
    queue_mib: int | None = setting(None, "nothing", ge=1)
    """How many MiB of embeddings one engine may hold for its requests, by default 1,024 or more for a wide model."""
    load_timeout: float = setting(21600.0, "nothing", gt=0)
    """How many seconds an engine or an encoder may take to download and load the model before the run fails."""
    request_timeout: float = setting(1800.0, "nothing", gt=0)
    """How many seconds one request may take before it fails."""
    args: dict[str, Any] = setting(dict, "answers")  # noqa: RUF009
    """Arguments for the engine itself, of which only those such as `quantization` invalidate answers."""

    def __post_init__(self) -> None:
        if self.backend not in ("auto", *BACKENDS) and not re.fullmatch(r"[\w.]+:\w+", self.backend):
            raise ConfigError(f"engine.backend must be auto, vllm, transformers or module:Class, not {self.backend!r}.")
        check_replicas(self.replicas, "engine")
        self._check_arguments()
        if self.per_gpu is not None and not 1 <= self.per_gpu <= (MOST_PER_GPU if self.gpus == 1 else 1):
            raise ConfigError(f"engine.per_gpu must be from 1 to {MOST_PER_GPU}, and 1 for an engine of several GPUs.")
        if self.fp8 and self.arguments["quantization"] != "fp8":
            raise ConfigError("engine.fp8 and engine.args.quantization ask for different things: keep one.")
        share = self.memory_share
        if share is not None and not (type(share) in (int, float) and 0 < share <= 1):
            name = "gpu_memory" if self.gpu_memory is not None else "args.gpu_memory_utilization"
            raise ConfigError(f"engine.{name} must be above 0 and at most 1.")

    def _check_arguments(self) -> None:
        arguments = self.arguments
        for name, key in _RESERVED.items():
            if name in arguments:
                raise ConfigError(f"engine.args.{name} is not allowed: set {key} instead.")
        for name in (*_SHORT_NAMES.values(), "max_model_len", "max_num_seqs", "max_num_batched_tokens"):
            value = arguments.get(name, 1)
            if type(value) is not int or value < 1:
                raise ConfigError(f"engine.args.{name} must be a whole number above 0, not {value!r}.")
        for name, key, default in _SYNONYMS:
            own = getattr(self, key)
            if own != default and arguments.get(name, own) != own:
                raise ConfigError(f"engine.{key} is {own} but engine.args.{name} is {arguments[name]}: keep one.")

    @property
    def arguments(self) -> dict[str, Any]:
        """`args` under their Python names, however they were spelled. A null leaves the default."""
        named: dict[str, Any] = {}
        for spelling, value in self.args.items():
            name = str(spelling).lstrip("-").replace("-", "_")
            name = _SHORT_NAMES.get(name, name)
            if name in named:
                raise ConfigError(f"engine.args gives {name} twice, under two spellings: keep one of them.")
            if value is not None:
                named[name] = value
        return {"quantization": "fp8"} | named if self.fp8 else named

    @property
    def ranks(self) -> tuple[int, int]:
        """The tensor-parallel and pipeline-parallel sizes."""
        arguments = self.arguments
        return (
            arguments.get("tensor_parallel_size", self.tensor_parallel),
            arguments.get("pipeline_parallel_size", self.pipeline_parallel),
        )

    @property
    def data_parallel(self) -> int:
        return self.arguments.get("data_parallel_size", 1)

    @property
    def gpus(self) -> int:
        """GPUs that one replica takes. Decode context parallelism reuses the tensor-parallel ranks."""
        tensor, pipeline = self.ranks
        return tensor * pipeline * self.data_parallel * self.arguments.get("prefill_context_parallel_size", 1)

    @property
    def max_context(self) -> int | None:
        return self.arguments.get("max_model_len", self.context_length)

    @property
    def memory_share(self) -> float | None:
        return self.arguments.get("gpu_memory_utilization", self.gpu_memory)

    @property
    def answer_settings(self) -> dict[str, Any]:
        """The arguments that change answers by more than rounding. They go into request keys."""
        return {
            name: value
            for name, value in self.arguments.items()
            if (name in _CHANGE_ANSWERS and value not in ("auto", {}, [])) or (name, value) == ("load_format", "dummy")
        }
