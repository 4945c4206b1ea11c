"""The engine section, and everything that is decided or refused before weights load."""

import importlib.metadata
import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest

from pipeline.config.engine import EngineConfig
from pipeline.engines import engine_class, open_engine
from pipeline.engines.vllm import settings
from pipeline.engines.vllm.launch import claim_cache
from pipeline.errors import ConfigError
from tests.engines.support import spec_for, tiny_family


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return tiny_family("smolvlm", tmp_path_factory.mktemp("model"), cheap=True)


@pytest.mark.parametrize(
    ("given", "ranks", "gpus"),
    [
        ({}, (1, 1), 1),
        ({"tensor_parallel": 2, "pipeline_parallel": 3}, (2, 3), 6),
        ({"args": {"tensor_parallel_size": 4}}, (4, 1), 4),
        ({"tensor_parallel": 2, "args": {"--pipeline-parallel-size": 2, "tp": 2}}, (2, 2), 4),
        ({"args": {"data-parallel-size": 2, "prefill_context_parallel_size": 3}}, (1, 1), 6),
        ({"args": {"-tp": 4, "decode_context_parallel_size": 2, "pp": None}}, (4, 1), 4),
    ],
)
def test_parallelism_is_counted_wherever_it_is_given(given, ranks, gpus):
    config = EngineConfig(**given)
    assert (config.ranks, config.gpus) == (ranks, gpus)


def test_context_and_memory_come_from_either_place():
    assert (EngineConfig().max_context, EngineConfig().memory_share) == (None, None)
    for config in (
        EngineConfig(context_length=99, gpu_memory=0.5),
        EngineConfig(args={"max-model-len": 99, "gpu_memory_utilization": 0.5}),
    ):
        assert (config.max_context, config.memory_share) == (99, 0.5)


def test_only_arguments_that_change_answers_go_into_keys():
    speed = {"enforce_eager": True, "max_num_seqs": 8, "tp": 2, "kv_cache_dtype": "auto", "load_format": "pt"}
    assert EngineConfig(args=speed).answer_settings == {}
    answers = {"quantization": "fp8", "kv_cache_dtype": "fp8", "hf_overrides": {"a": 1}, "load_format": "dummy"}
    dashed = {name.replace("_", "-"): value for name, value in (speed | answers).items()}
    assert EngineConfig(args=dashed).answer_settings == answers


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"backend": "vlm"}, "engine.backend must be"),
        ({"replicas": 0}, "engine.replicas"),
        ({"replicas": (3, 2)}, "engine.replicas"),
        ({"gpu_memory": 1.5}, "engine.gpu_memory must"),
        ({"args": {"gpu_memory_utilization": "most"}}, "args.gpu_memory_utilization must"),
        ({"args": {"tp": "2"}}, "tensor_parallel_size must be a whole number"),
        ({"tensor_parallel": 2, "args": {"tensor-parallel-size": 4}}, "is 2 but .* is 4"),
        ({"context_length": 10, "args": {"max_model_len": 20}}, "is 10 but .* is 20"),
        ({"args": {"tp": 2, "tensor_parallel_size": 2}}, "twice"),
        ({"args": {"model": "other"}}, "set model.name"),
    ],
)
def test_bad_settings_are_named(given, message):
    with pytest.raises(ConfigError, match=message):
        EngineConfig(**given)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (spec_for("vllm", {"enforce-eagre": True}), "enforce_eagre .* nearest is 'enforce_eager'"),
        (spec_for("vllm", {"mm_processor_kwargs": {"size": 1}}), "would have no effect"),
        (spec_for("vllm", {"language_model_only": False}), "must be true"),
        (spec_for("vllm", {"dp": 2}, spans_nodes=True), "cannot span nodes"),
        (spec_for("transformers", {"max_num_seq": 2}), "nearest is 'max_num_seqs'"),
        (spec_for("transformers", {"tp": 2}), "runs on one device"),
        (spec_for("transformers", embedded=False), "needs vLLM"),
        (spec_for("no.such:Engine"), "cannot be imported"),
        (spec_for("pathlib:Path"), "not a subclass"),
    ],
)
def test_an_engine_refuses_what_it_cannot_run(family, spec, message):
    with pytest.raises(ConfigError, match=message):
        open_engine(family, spec)


@pytest.mark.parametrize(("name", "message"), [("inkling", "only on GPUs"), ("qwen3_5", "only in bfloat16")])
def test_what_vllms_cpu_build_lacks_is_refused(tmp_path, name, message):
    family = tiny_family(name, tmp_path, "float32")
    with pytest.raises(ConfigError, match=message):
        open_engine(family, spec_for("vllm"))
    open_engine(family, spec_for("vllm", device="gpu"))


def test_an_engine_of_your_own_is_found_by_name(family):
    engine = open_engine(family, spec_for("pipeline.engines.transformers.engine:TransformersEngine"))
    assert type(engine) is engine_class("transformers")


def test_a_missing_entry_point_says_how_to_install_it(family, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: importlib.metadata.EntryPoints())
    with pytest.raises(ConfigError, match=r"pip install \..*encoder\.mode: engine"):
        open_engine(family, spec_for("vllm"))
    open_engine(family, spec_for("vllm", embedded=False))


def test_capacity_exceeds_what_runs_at_once():
    assert engine_class("vllm").capacity(spec_for("vllm", {"max_num_seqs": 10, "pp": 2})) == 30
    assert engine_class("transformers").capacity(spec_for("transformers", {"max_num_seqs": 10})) == 20


def test_gpu_arguments_leave_graphs_on_and_yield_to_the_users(family):
    spec = spec_for("vllm", {"max-num-seqs": 7, "tp": 2}, device="gpu", gpu_memory=0.8)
    arguments = settings.engine_arguments(family, spec)
    assert (arguments["max_num_seqs"], arguments["gpu_memory_utilization"]) == (7, 0.8)
    assert not {"enforce_eager", "kv_cache_memory_bytes"} & set(arguments)
    assert not {"OMP_NUM_THREADS", "TORCHDYNAMO_DISABLE"} & set(settings.environment(spec))
    specs = (spec_for("vllm"), spec, replace(spec, spans_nodes=True))
    executors = [settings.engine_arguments(family, one)["distributed_executor_backend"] for one in specs]
    assert executors == ["uni", "mp", "ray"]


def test_a_users_mapping_adds_to_ours(family):
    spec = spec_for("vllm", {"limit_mm_per_prompt": {"video": 1}}, embedded=False)
    assert settings.engine_arguments(family, spec)["limit_mm_per_prompt"] == {"image": 4, "video": 1, "audio": 0}


def test_a_users_plugin_filter_lets_ours_through(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "theirs")
    assert settings.environment(spec_for("vllm"))["VLLM_PLUGINS"] == "theirs,mmpipe"


def test_live_engines_get_caches_of_their_own_and_later_ones_reuse_them(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    for _ in range(2):
        with ExitStack() as held:
            assert [claim_cache(held), claim_cache(held)] == [tmp_path, tmp_path / "mmpipe-1"]
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "mmpipe.lock"))  # no folder can be made here
    with ExitStack() as held:
        assert claim_cache(held).is_dir()


def test_the_plugin_and_the_checks_import_nothing_heavy(family):
    script = """
import sys
from importlib.metadata import entry_points
(plugin,) = entry_points(group="vllm.general_plugins", name="mmpipe")
plugin.load()()
assert not {"numpy", "torch", "vllm"} & set(sys.modules)

from pipeline.engines import EngineSpec, open_engine
from pipeline.config.engine import EngineConfig
from pipeline.models import open_family
from pipeline.config.model import ModelConfig
for backend in ("vllm", "transformers"):
    config = EngineConfig(backend, args={"max_num_seqs": 2})
    open_engine(open_family(ModelConfig(sys.argv[1])), EngineSpec(config, backend, "cpu", True, 64, 1, 1))
assert not {"ray", "torch", "transformers", "vllm"} & set(sys.modules)
"""
    assert "MMPIPE_VLLM_PLUGIN" not in os.environ
    subprocess.run([sys.executable, "-c", script, family.config.name], check=True)


@pytest.mark.parametrize("tuned", [True, False])
def test_llama_4_keeps_its_own_temperature_tuning_in_a_short_context(tmp_path, tuned):
    family = tiny_family("llama4", tmp_path, text={"attn_temperature_tuning": tuned})
    arguments = settings.engine_arguments(family, spec_for("vllm"))
    assert arguments["override_generation_config"] == {"attn_temperature_tuning": tuned}


def test_latent_attention_avoids_the_rotary_kernel_on_a_cpu_only(tmp_path):
    family = tiny_family("kimi_vl", tmp_path)
    cpu, gpu = (settings.engine_arguments(family, spec_for("vllm", device=device)) for device in ("cpu", "gpu"))
    assert cpu["compilation_config"] == {"custom_ops": ["-rotary_embedding"]}
    assert "custom_ops" not in gpu["compilation_config"]
