"""Choosing a family, and what it does with its settings."""

import pickle
import shutil

import numpy as np
import pytest

from pipeline.cli import main
from pipeline.config.jobfile import load_job
from pipeline.config.model import ModelConfig
from pipeline.errors import ConfigError
from pipeline.planning.resolved import ResolvedJob
from tests.models.support import FAMILIES, IMAGE, ROOT, edit_json, load, noise, run_python, says, sized
from tests.support.checkpoints import write_adapter, write_checkpoint
from tests.support.jobs import stand_in_job, write_shard


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in (*FAMILIES, "generic")),
        ("smolvlm", {"model_type": "smolvlm"}),
        ("qwen3_5", {"moe": True}),
        ("qwen3_vl", {"moe": True}),
        ("inkling", {"towers": ()}),
    ],
)
def test_the_config_chooses_the_family(tiny, name, options):
    family = load(tiny(name, **options))
    assert (family.name, family.has_tower, family.context_length) == (name, name != "generic", 8192)


def test_the_fallback_names_the_mode_that_can_run_it(family):
    with pytest.raises(ConfigError, match=r"encoder\.mode to engine"):
        family("generic").prepare(noise(9, 9), sized(9, 9))


def test_the_fallback_takes_a_config_that_leaves_sizes_to_defaults(tiny, tmp_path):
    folder = shutil.copytree(tiny("generic"), tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config.update(text_config={"model_type": "llama"}))
    family = load(folder)
    family.check_parallel(2, 2)
    assert (family.vocab_size, family.context_length, family.hidden_size) == (512, 2048, 4096)


@pytest.mark.parametrize("model_type", ["llava", "idefics3"])
def test_an_entry_point_adds_or_replaces_a_family(tiny, tmp_path, monkeypatch, model_type):
    module = f"outside_{model_type}"
    (tmp_path / f"{module}.py").write_text(
        "from pipeline.models.generic.family import Generic\nclass Mine(Generic):\n    name = 'mine'\n"
    )
    metadata = tmp_path / "outside-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: outside\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        f"[mmpipe.families]\n{model_type} = {module}:Mine\nllama4 = {module}:Absent\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert load(tiny("generic" if model_type == "llava" else "smolvlm")).name == "mine"
    with pytest.raises(ConfigError, match="Absent cannot be loaded"):
        load(tiny("llama4"))


def test_planning_imports_nothing_heavy(tiny, tmp_path):
    code = """
import json, sys
from pipeline.models import open_family
from pipeline.config.model import ModelConfig
from pipeline.records import MediaInfo
for folder in sys.argv[2:]:
    family = open_family(ModelConfig(folder))
    ids = family.encode_chat([{"role": "user", "content": [{"type": "image"}]}])
    family.expand(ids, [MediaInfo("key", "image", 640, 480)])
    family.input_size(MediaInfo("key", "image", 640, 480))
    family.encode_choices(["yes", "no"]), family.check_parallel(1, 1), family.resolve_dtype("cpu")
family.open_adapter(sys.argv[1])
print(json.dumps([name for name in ("torch", "transformers", "vllm", "ray") if name in sys.modules]))
"""
    adapter = write_adapter(tiny("generic"), tmp_path / "adapter")
    assert run_python(code, adapter, *map(tiny, (*FAMILIES, "generic"))) == []


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_travels_without_its_tokenizer(family, name):
    original, messages = family(name), [says("user", IMAGE, "a cat")]
    ids, packed = original.encode_chat(messages), pickle.dumps(original)
    assert len(packed) < 8192
    assert pickle.loads(packed).encode_chat(messages) == ids


@pytest.mark.parametrize("name", FAMILIES)
def test_a_read_only_or_strided_image_is_prepared_alike(family, name):
    image = noise(150, 90)
    strided = np.asfortranarray(image)
    strided.flags.writeable = False
    prepared = family(name).prepare(strided, sized(150, 90)).data
    assert prepared.flags.c_contiguous
    assert np.array_equal(prepared, family(name).prepare(image, sized(150, 90)).data)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("size", [(30, 20), (333, 1001), (4000, 3000), (2000, 5)])
def test_pixels_at_the_input_size_reach_the_tower_as_they_are(family, name, size):
    chosen, info = family(name, **({} if name in ("smolvlm", "llama4") else {"max_pixels": 90_000})), sized(*size)
    width, height = chosen.input_size(info)
    image, layout = noise(width, height), chosen.layout(info)
    prepared = chosen.prepare(image, info)
    canvas = prepared.data
    if canvas.ndim == 4:
        rows, columns = (max(count, 1) for count in layout.grid)
        canvas = np.vstack([np.hstack(canvas[row * columns : (row + 1) * columns]) for row in range(rows)])
    assert np.array_equal(canvas[:height, :width], image)
    assert not canvas[height:].any() and not canvas[:, width:].any()

    other = chosen.prepare(noise(width + 7, height // 2 + 1), info)
    assert (other.grid, other.rows) == (layout.grid, layout.rows)
    assert (other.enlarged or other.data.shape) == (prepared.enlarged or prepared.data.shape)


def test_the_fallback_takes_a_picture_at_its_own_size(family):
    assert family("generic").input_size(sized(4000, 3000)) == (4000, 3000)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("smolvlm", {"max_pixels": 9999}, "max_pixels does not apply.*max_tiles"),
        ("smolvlm", {"max_tiles": 37}, "at most 36"),
        ("llama4", {"min_pixels": 9999}, "min_pixels does not apply"),
        ("qwen3_5", {"max_tiles": 1}, "max_tiles does not apply.*max_pixels"),
        ("qwen3_5", {"max_pixels": 1023}, "at least 1024"),
        ("qwen3_5", {"min_pixels": 9000, "max_pixels": 8000}, "cannot be above"),
        ("kimi_vl", {"min_pixels": 9999}, "min_pixels does not apply"),
        ("kimi_vl", {"max_pixels": 10**6}, "from 784 to 802816"),
        ("inkling", {"max_pixels": 100}, "at least 1600"),
        ("generic", {"max_tiles": 1}, "mm_processor_kwargs"),
        ("smolvlm", {"revision": "main"}, "hub ids only"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(family, name, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        family(name, **settings)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {"max_tiles": 4}) for name in ("smolvlm", "llama4")),
        *((name, {"max_pixels": 50_000}) for name in ("qwen3_5", "qwen3_vl", "qwen2_5_vl", "kimi_vl", "inkling")),
        *((name, {"min_pixels": 6_000_000}) for name in ("qwen3_5", "inkling")),
    ],
)
def test_a_size_setting_changes_the_layout_and_the_keys(family, name, settings):
    usual, changed = family(name), family(name, **settings)
    assert changed.layout(sized(640, 480)).rows != usual.layout(sized(640, 480)).rows
    assert changed.preprocessing != usual.preprocessing


@pytest.mark.parametrize(("name", "rows"), [("qwen3_5", 972), ("kimi_vl", 1036), ("inkling", 2700)])
def test_a_large_photo_is_bounded_by_default(family, name, rows):
    assert family(name).layout(sized(4000, 3000)).rows == rows


@pytest.mark.parametrize(
    ("name", "tensor", "pipeline", "cause"),
    [
        ("smolvlm", 3, 1, "tensor_parallel is 3.*only 1, 2, 4."),
        ("smolvlm", 1, 2, "pipeline_parallel is 2.*only 1."),
        ("qwen3_5", 4, 1, "only 1, 2."),
        ("qwen3_5", 1, 5, "only 1 to 4."),
        ("llama4", 8, 1, "only 1, 2, 4."),
        ("kimi_vl", 3, 1, "only 1, 2, 4."),
        ("inkling", 1, 3, "only 1 to 2."),
    ],
)
def test_a_size_that_the_model_cannot_take_lists_those_it_can(family, name, tensor, pipeline, cause):
    family(name).check_parallel(2, 1 if name == "smolvlm" else 2)
    with pytest.raises(ConfigError, match=cause + "$"):
        family(name).check_parallel(tensor, pipeline)


def test_a_model_without_text_layers_takes_one_stage(tmp_path):
    family = load(write_checkpoint("inkling", tmp_path, text={"num_hidden_layers": 0}, towers=("audio",)))
    family.check_parallel(1, 1)
    with pytest.raises(ConfigError, match=r"only 1\."):
        family.check_parallel(1, 2)


def test_ranks_may_outnumber_key_value_heads_only_evenly(tmp_path):
    sizes = {"num_attention_heads": 12, "num_key_value_heads": 3, "intermediate_size": 96}
    family = load(write_checkpoint("smolvlm", tmp_path, text=sizes))
    with pytest.raises(ConfigError, match=r"only 1, 3, 6, 12\."):
        family.check_parallel(4, 1)


@pytest.mark.parametrize(
    ("name", "dtype", "native", "cpu", "gpu"),
    [
        ("smolvlm", "auto", False, "float32", "bfloat16"),
        ("smolvlm", "auto", True, "bfloat16", "bfloat16"),
        ("smolvlm", "float16", False, "float16", "float16"),
        ("qwen3_5", "auto", False, "bfloat16", "bfloat16"),
    ],
)
def test_the_dtype_follows_the_hardware_and_the_precision_does_not(family, monkeypatch, name, dtype, native, cpu, gpu):
    monkeypatch.setattr("pipeline.models.base.cpu_has_bfloat16", lambda: native)
    chosen = family(name, dtype=dtype)
    assert (chosen.resolve_dtype("cpu"), chosen.resolve_dtype("gpu"), chosen.precision) == (cpu, gpu, gpu)


def test_a_checkpoints_code_runs_only_when_allowed(tiny, tmp_path):
    folder = shutil.copytree(tiny("kimi_vl", tiktoken=True), tmp_path / "model")
    with (folder / "remote.py").open("a") as code:
        code.write(f"\nPath({str(tmp_path / 'ran')!r}).touch()\n")
    with pytest.raises(ConfigError, match=r"model\.trust_remote_code"):
        load(folder)
    assert not (tmp_path / "ran").exists()
    load(folder, trust_remote_code=True)
    assert (tmp_path / "ran").exists()
    with pytest.raises(ConfigError, match=r"model\.trust_remote_code"):
        load(folder)


def test_an_adapter_is_known_by_its_contents(family, tiny, tmp_path):
    qwen = family("qwen3_5")
    first, copy, other = (
        qwen.open_adapter(str(write_adapter(tiny("qwen3_5"), tmp_path / name, seed=seed)))
        for name, seed in {"first": 0, "copy": 0, "other": 1}.items()
    )
    assert first.identity == copy.identity != other.identity
    assert pickle.loads(pickle.dumps(first)).path() == tmp_path / "first"


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("smolvlm", "q_proj"),
        ("smolvlm", "proj"),
        ("qwen3_5", "linear_fc1"),
        ("llama4", "linear_1"),
        ("inkling", "linear_0"),
        ("inkling", "encoder"),
        ("generic", "v_proj"),
    ],
)
def test_an_adapter_that_touches_the_tower_is_refused(family, tiny, tmp_path, name, target):
    assert family(name).open_adapter(str(write_adapter(tiny(name), tmp_path / "language"))).config["r"] == 8
    with pytest.raises(ConfigError, match=f"changes the encoder.*{target}"):
        family(name).open_adapter(str(write_adapter(tiny(name), tmp_path / "tower", targets=[target], tower=True)))


def test_other_adapters_are_refused(family, tiny, tmp_path):
    folder = write_adapter(tiny("smolvlm"), tmp_path)
    with pytest.raises(ConfigError, match="takes no lora"):
        family("kimi_vl").open_adapter(str(folder))
    with pytest.raises(ConfigError, match=r"holds adapter_config\.json"):
        family("smolvlm").open_adapter(str(tiny("smolvlm")))
    edit_json(folder / "adapter_config.json", lambda config: config.update(peft_type="IA3"))
    with pytest.raises(ConfigError, match="IA3"):
        family("smolvlm").open_adapter(str(folder))


@pytest.mark.parametrize("name", FAMILIES[1:])
def test_each_ready_job_has_settings_that_its_family_takes(tiny, name):
    model = load_job(str(ROOT / "conf" / f"{name}.yaml")).model
    assert isinstance(model, ModelConfig)
    settings = {key: value for key, value in vars(model).items() if key != "name"}
    assert load(tiny(name), **settings).name == name


@pytest.mark.parametrize(
    ("other", "reason"),
    [({"hidden_size": 96}, "its hidden size is 96"), ({"num_hidden_layers": 5}, "it needs 5 layers")],
)
def test_an_adapter_for_another_model_is_bad_configuration(tiny, tmp_path, capsys, other, reason):
    adapter = write_adapter(write_checkpoint("smolvlm", tmp_path / "other", text=other), tmp_path / "adapter")
    model = shutil.copytree(tiny("smolvlm"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    write_shard(tmp_path / "in/a.parquet", [1])
    places = ["--input", str(tmp_path / "in"), "--output", str(tmp_path / "out"), "--model", str(model)]
    assert main(["peek", *places, "--prompt", "Why?", "--set", f"model.lora={adapter}"]) == 2
    assert f"was made for another model: {reason}" in capsys.readouterr().err
    with pytest.raises(ConfigError, match=reason):
        ResolvedJob.resolve(load_job(stand_in_job(tmp_path, model), {"tasks.caption.lora": str(adapter)}))
