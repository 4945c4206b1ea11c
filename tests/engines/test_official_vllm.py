"""The plugin against the official vLLM 0.35 wheel, which `make install` unpacks beside the CPU build."""

import ast
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from pipeline.checks.local_answers import make_prompts
from pipeline.engines.requests import lay_out
from pipeline.engines.vllm import lora, settings
from pipeline.models.qwen.language import Language
from tests.engines.support import case, clip, photo, spec_for, tiny_family
from tests.support.checkpoints import write_adapter

pytestmark = pytest.mark.vllm
ROOT = Path(__file__).parents[2]
WHEEL = ROOT / ".tools" / "vllm-official"
SPEC = spec_for("vllm", device="gpu")
MODELS = {
    "idefics3": ("smolvlm", {}),
    "smolvlm": ("smolvlm", {"model_type": "smolvlm"}),
    "qwen3_5": ("qwen3_5", {}),
    "qwen3_5_moe": ("qwen3_5", {"moe": True}),
    "qwen3_vl": ("qwen3_vl", {}),
    "qwen3_vl_moe": ("qwen3_vl", {"moe": True}),
    "qwen2_5_vl": ("qwen2_5_vl", {}),
    "llama4": ("llama4", {}),
    "kimi_vl": ("kimi_vl", {}),
    "inkling": ("inkling", {}),
}
# What our classes add to vLLM's. Any other name must be one that vLLM has.
OURS = {"modalities", "grid_field", "_fields"}


@pytest.fixture(scope="module")
def requests(tmp_path_factory):
    made = {}
    for name, (kind, options) in MODELS.items():
        family = tiny_family(kind, tmp_path_factory.mktemp(name), **options)
        second = clip(440) if kind == "inkling" else photo("rocket", (70, 170))
        cases = [case("First", second, "then", photo("chelsea", (192, 128)), "Well?")]
        made[name] = family, SPEC, make_prompts(family, spec_for("vllm"), cases)[0]
    return made


@pytest.fixture(scope="module")
def report(requests, tmp_path_factory):
    assert (WHEEL / "vllm").is_dir(), "run `make install`"
    folder = tmp_path_factory.mktemp("official")
    exchange = folder / "exchange"
    exchange.write_bytes(pickle.dumps(requests))
    environment = os.environ | {"PYTHONPATH": f"{WHEEL}{os.pathsep}{ROOT}", "VLLM_CACHE_ROOT": str(folder)}
    subprocess.run([sys.executable, "-m", "tests.engines.front_end", exchange], env=environment, check=True)
    found = pickle.loads(exchange.read_bytes())
    assert found["version"].startswith("0.35.")
    return found


def assert_hooks_fit(hooks):
    assert hooks
    for name, (ours, theirs) in hooks.items():
        if name == "supports_encoder_cudagraph":  # only some of the stock classes declare it
            continue
        if name == "embed_multimodal" and theirs != "absent":
            assert [kind for _, kind in ours] == [kind for _, kind in theirs]
        else:
            assert theirs == ("absent" if name in OURS else ours), name


def test_the_processors_hooks_have_vllms_signatures(report):
    for hooks in report["hooks"].values():
        assert_hooks_fit(hooks)


@pytest.mark.parametrize("name", MODELS)
def test_the_front_end_hands_embeddings_to_the_plugin_model(report, requests, name):
    (family, spec, prompt), seen = requests[name], report[name]
    token_ids, placed = lay_out(family, spec, prompt)
    assert_hooks_fit(seen["hooks"])
    assert seen["towers_off"]
    assert seen["token_ids"] == token_ids
    assert seen["sent_again"] == [False, False]
    for media, key, rows, ranges in zip(prompt.media, seen["keys"], seen["rows"], seen["places"], strict=True):
        layout = family.layout(media.info)
        covered = [token for first, last in ranges for token in token_ids[first : last + 1]]
        assert key.endswith(media.key)
        assert np.array_equal(rows, media.data)
        assert covered == [layout.embed_token] * layout.rows
    if name.startswith("qwen"):
        ours = Language(family, torch.device("cpu"), torch.float32).positions(len(token_ids), placed)
        assert seen["positions"] == ours.tolist()


@pytest.mark.parametrize("name", MODELS)
def test_loading_sharding_quantisation_and_lora_stay_vllms(report, name):
    changed = {hook for hook in report[name]["hooks"] if not hook.startswith("supports_")} - OURS
    more = {"inkling": ("__init__", "load_weights"), "qwen3_vl": ("__init__",)}
    assert changed == {"embed_multimodal", *more.get(MODELS[name][0], ())}


def test_every_argument_that_we_pass_exists(requests, tmp_path):
    family = requests["llama4"][0]
    passed = set(lora.engine_arguments([write_adapter(family.config.name, tmp_path)], "gpu"))
    for device in ("cpu", "gpu"):
        for embedded in (True, False):
            passed |= set(settings.engine_arguments(family, spec_for("vllm", device=device, embedded=embedded)))
    assert passed <= settings.argument_names(WHEEL / "vllm")


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_vl_moe"])
def test_the_plugin_sets_all_that_follows_from_vllms_switch_for_deepstack(name):
    def deepstack_attributes(path, cls):
        (found,) = (node for node in ast.parse(path.read_text()).body if getattr(node, "name", "").endswith(cls))
        (init,) = (node for node in found.body if getattr(node, "name", "") == "__init__")
        stored = [node for node in ast.walk(init) if isinstance(getattr(node, "ctx", 0), ast.Store)]
        return {node.attr for node in stored if re.search("deepstack|multiscale", getattr(node, "attr", ""))}

    theirs = deepstack_attributes(WHEEL / f"vllm/model_executor/models/{name}.py", "ForConditionalGeneration")
    ours = deepstack_attributes(ROOT / "pipeline/models/qwen3_vl/vllm.py", "WithTaps")
    assert ours == theirs - {"deepstack_input_embeds_num_tokens"}  # which vLLM reads with a default


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_inklings_towers_are_where_the_plugin_drops_them(vendor):
    module = ast.parse((WHEEL / "vllm" / "models" / "inkling" / vendor / "model.py").read_text())
    (stock,) = (node for node in module.body if getattr(node, "name", "") == "InklingForConditionalGeneration")
    methods = {node.name: node for node in stock.body if isinstance(node, ast.FunctionDef)}
    attributes = {
        name: {node.attr for node in ast.walk(method) if isinstance(node, ast.Attribute)}
        for name, method in methods.items()
    }
    stored = [node for node in ast.walk(methods["__init__"]) if isinstance(getattr(node, "ctx", 0), ast.Store)]
    assert {node.attr for node in stored if isinstance(node, ast.Attribute)} == {"visual", "audio"}
    users = {name for name, used in attributes.items() if used & {"visual", "audio"}}
    assert users == {"__init__", "embed_multimodal", "_process_image_input", "_process_audio_input"}
    assert {"model.audio.", "model.visual."} <= {
        getattr(node, "value", None) for node in ast.walk(stock) if isinstance(node, ast.Constant)
    }
