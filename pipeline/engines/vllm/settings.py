"""The arguments and environment of a vLLM engine, worked out without importing vLLM."""

from __future__ import annotations

import ast
import importlib.metadata
import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.engines.startup import cpu_threads, family_module, refuse_unknown_arguments
from pipeline.engines.vllm.tuning import tuning
from pipeline.errors import ConfigError

if TYPE_CHECKING:
    from pipeline.engines.base import EngineSpec
    from pipeline.models.base import Family

WAY_ROUND = "set `encoder.mode: engine` to run stock vLLM"

_EMBEDDINGS_ONLY = {"enable_mm_embeds": True, "language_model_only": True}


def check(family: Family, spec: EngineSpec) -> None:
    package = importlib.util.find_spec("vllm")
    if package is None or package.origin is None:
        raise ConfigError(
            'vLLM is not installed: run `pip install ".[vllm]"` in the checkout, or set engine.backend to transformers.'
        )
    arguments = spec.config.arguments
    if arguments:
        refuse_unknown_arguments(spec, argument_names(Path(package.origin).parent))
    if spec.spans_nodes and spec.config.data_parallel > 1:
        raise ConfigError("engine.args.data_parallel_size cannot span nodes: raise engine.replicas instead.")
    if reason := why_no_hidden_states(spec.tapped_layers, spec.generates):
        raise ConfigError(f"{reason}: set engine.backend to transformers.")
    if spec.device == "cpu":
        _check_cpu(family, spec)
    if not spec.embedded:
        return
    if "mm_processor_kwargs" in arguments:
        raise ConfigError(
            "engine.args.mm_processor_kwargs would have no effect, because the encoder pool prepares the "
            f"media: set model.max_tiles, model.min_pixels or model.max_pixels, or {WAY_ROUND}."
        )
    for name, needed in _EMBEDDINGS_ONLY.items():
        if arguments.get(name, needed) != needed:
            raise ConfigError(f"engine.args.{name} must be true to take embeddings: remove it, or {WAY_ROUND}.")
    plugin_model(family)
    _check_entry_point()


def why_no_hidden_states(layers: frozenset[int], generates: bool) -> str | None:
    """vLLM returns them from its pooling runner, which does not generate."""
    if layers - {-1}:
        return "vLLM gives the hidden states of the last layer only"
    return "vLLM cannot give hidden states and generate in one job" if layers and generates else None


def _check_cpu(family: Family, spec: EngineSpec) -> None:
    if not family.has_vllm_cpu_kernels:
        raise ConfigError(f"vLLM runs {family.config.name} only on GPUs: set engine.backend to transformers.")
    if spec.config.fp8:
        raise ConfigError("engine.fp8 needs a GPU: remove it.")
    dtype = spec.config.arguments.get("dtype", family.resolve_dtype("cpu"))
    if family.needs_bfloat16_on_cpu and dtype in ("float32", "float16"):
        raise ConfigError(
            f"On a CPU vLLM runs {family.config.name} only in bfloat16: "
            "leave model.dtype unset, or set engine.backend to transformers."
        )


def argument_names(package: Path) -> set[str]:
    """The fields of AsyncEngineArgs, read from source because importing it takes many seconds."""
    module = ast.parse((package / "engine" / "arg_utils.py").read_text(encoding="utf-8"))
    return {
        field.target.id
        for node in module.body
        if isinstance(node, ast.ClassDef) and node.name in ("EngineArgs", "AsyncEngineArgs")
        for field in node.body
        if isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Name)
    }


def _check_entry_point() -> None:
    if "mmpipe" not in importlib.metadata.entry_points(group="vllm.general_plugins").names:
        raise ConfigError(
            "vLLM cannot find mmpipe's plugin, because mmpipe is on the path but not installed: "
            f"run `pip install .` in the checkout on every node, or {WAY_ROUND}."
        )


def plugin_model(family: Family) -> tuple[str, str] | None:
    """The stock architecture and the "module:Class" that stands in for it. A text-only model needs none."""
    if not family.kinds:
        return None
    module = family_module(family, "vllm")
    architectures = family.checkpoint.config.get("architectures")
    if module is None or not architectures:
        raise ConfigError(f"mmpipe has no vLLM plugin model for {family.config.name}: {WAY_ROUND}.")
    return architectures[0], f"{module}:{architectures[0]}"


def engine_arguments(family: Family, spec: EngineSpec) -> dict[str, Any]:
    """Our defaults under the user's own arguments."""
    tensor, pipeline = spec.config.ranks
    given = spec.config.arguments
    defaults: dict[str, Any] = {
        "dtype": family.resolve_dtype(spec.device),
        "trust_remote_code": family.config.trust_remote_code,
        "tensor_parallel_size": tensor,
        "pipeline_parallel_size": pipeline,
        # Left unset, vLLM picks Ray inside a placement group and waits for GPUs that its actor holds.
        "distributed_executor_backend": _executor(spec),
        "max_model_len": spec.context_length,
        "generation_config": "vllm",
        "use_tqdm_on_load": False,
        **tuning(family, spec),
    }
    if spec.device == "gpu":
        defaults["gpu_memory_utilization"] = spec.gpu_memory
    if spec.embedded:
        # Prompts arrive as tokens and the family decodes the answers. Other modes may load a tokenizer.
        defaults |= _EMBEDDINGS_ONLY | {"skip_tokenizer_init": not spec.guided, "tokenizer_mode": "hf"}
        defaults["mm_processor_cache_gb"] = spec.queue_mib / 1024
    else:
        limits: dict[str, Any] = {"video": 0, "image": 0, "audio": 0} | dict.fromkeys(family.kinds, spec.max_media)
        defaults["limit_mm_per_prompt"] = limits
        defaults["mm_processor_kwargs"] = dict(family.processor_kwargs)
        if spec.stock_video:  # each pair of frames is a video of its own
            limits["video"] = {"count": spec.max_media, "num_frames": 2}
            defaults["mm_processor_kwargs"]["videos_kwargs"] = family.video_kwargs(2)
        if spec.device == "cpu":
            defaults["skip_mm_profiling"] = True
    if spec.guided:
        # One engine takes one backend. llguidance is the transformers engine's too, but needs a tokenizer.json here.
        backend = "guidance" if family.checkpoint.file("tokenizer.json") else "xgrammar"
        defaults["structured_outputs_config"] = {"backend": backend, "disable_any_whitespace": True}
    if spec.tapped_layers:
        pooler = {"task": "token_embed", "tok_pooling_type": "ALL", "use_activation": False}
        defaults |= {"runner": "pooling", "convert": "embed", "pooler_config": pooler}
    defaults |= family.vllm_arguments(spec.device)
    merged = {
        name: defaults[name] | value
        for name, value in given.items()
        if isinstance(value, dict) and isinstance(defaults.get(name), dict)
    }
    return defaults | given | merged


def _executor(spec: EngineSpec) -> str:
    if spec.spans_nodes:
        return "ray"
    return "uni" if spec.config.gpus == spec.config.data_parallel else "mp"


def environment(spec: EngineSpec) -> dict[str, str]:
    """Variables for the engine's processes. Those that the user has set are left out."""
    defaults = {"VLLM_NO_USAGE_STATS": "1"}
    forced = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}  # the host has threads, which a fork would lose
    if not spec.spans_nodes:
        defaults["VLLM_HOST_IP"] = "127.0.0.1"
    if spec.device == "cpu":
        # Binding wants a NUMA node for each rank and ignores the other stages that share the cores.
        defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
        defaults["GOMP_SPINCOUNT"] = "10000"
        if spec.config.arguments.get("enforce_eager", True):
            # vLLM would still compile its sampler on first use, which takes long and needs a C++ compiler.
            defaults["TORCHDYNAMO_DISABLE"] = "1"
        forced["OMP_NUM_THREADS"] = str(cpu_threads(spec))
        if "VLLM_CPU_OMP_THREADS_BIND" not in os.environ:
            # The worker then lives in the engine core, which saves a process and its imports.
            defaults["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if (allowed := os.environ.get("VLLM_PLUGINS")) is not None:
        forced["VLLM_PLUGINS"] = f"{allowed},mmpipe"
    return {name: value for name, value in defaults.items() if name not in os.environ} | forced
