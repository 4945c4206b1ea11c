import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks.stock_towers import STOCK
from benchmarks.tower_cases import Case, RandomFamily, inkling
from pipeline.config.model import ModelConfig
from pipeline.errors import MmpipeError
from pipeline.models import open_family
from pipeline.models.towers import transformer
from pipeline.records import MediaInfo
from tests.support.checkpoints import write_checkpoint
from tests.towers.cases import CPU, TINY, error, family_of, items_of, reference, stock_of

CLOSE = 1e-5
FAR = 0.05
FAMILIES = sorted(STOCK)
ONE_CASE_A_FAMILY = ["smolvlm", "qwen3_5", "qwen3_vl", "qwen2_5_vl", "kimi_vl", "llama4", "inkling-image"]


def errors(tower, items, expected):
    return [error(ours, theirs) for ours, theirs in zip(tower.embed(items), expected, strict=True)]


@pytest.mark.parametrize("name", TINY)
def test_a_mixed_batch_matches_transformers_and_a_flipped_one_does_not(name):
    items, tower = items_of(name), family_of(name).load_tower(CPU, torch.float32)
    expected = reference(stock_of(name), items)
    assert max(errors(tower, items, expected)) < CLOSE
    flipped = [dataclasses.replace(item, data=np.flip(item.data, -2).copy()) for item in items]
    assert min(errors(tower, flipped, expected)) > FAR


@pytest.mark.parametrize("name", ["qwen3_5", "qwen2_5_vl", "kimi_vl"])
def test_positions_follow_each_images_shape(name):
    """Sides below and above the learned table's, and the narrowest there can be."""
    case, tower = TINY[name], family_of(name).load_tower(CPU, torch.float32)
    items = [case.item(np.random.default_rng(0), *size) for size in [(30, 30), (30, 1700), (420, 30), (84, 84)]]
    expected = reference(stock_of(name), items)
    assert max(errors(tower, items, expected)) < CLOSE
    tower.frequencies = tower.frequencies * 0
    assert min(errors(tower, items, expected)) > 100 * CLOSE


@pytest.mark.parametrize("wrong", [{"window": 3}, {"whole_blocks": set()}, {"whole_blocks": {0, 1, 2}}])
def test_other_windows_fail_the_comparison(wrong):
    tower = family_of("qwen2_5_vl").load_tower(CPU, torch.float32)
    items = [TINY["qwen2_5_vl"].item(np.random.default_rng(0), *size) for size in [(224, 112), (140, 280)]]
    expected = reference(stock_of("qwen2_5_vl"), items)
    assert max(errors(tower, items, expected)) < CLOSE
    vars(tower).update(wrong)
    assert min(errors(tower, items, expected)) > FAR


@pytest.mark.parametrize("name", ["qwen3_5", "qwen2_5_vl"])
def test_a_batch_that_the_cpu_takes_in_parts_gives_the_same_rows(monkeypatch, name):
    monkeypatch.setattr(transformer, "CPU_PART_TOKENS", 100)
    items, tower = items_of(name, 8), family_of(name).load_tower(CPU, torch.float32)
    assert sum(map(tower.tokens, items)) > 300
    assert max(errors(tower, items, reference(stock_of(name), items))) < CLOSE


@pytest.mark.parametrize(("patch", "layers"), [(40, 4), (20, 2), (12, 4)])
def test_inkling_plans_its_layers_as_transformers_does(patch, layers):
    case = Case("inkling", inkling(16, patch, layers))
    stock, items = case.stock(CPU), case.items(2, seed=0, sides=(30, 80))
    tower = RandomFamily("inkling", stock).load_tower(CPU, torch.float32)
    assert max(errors(tower, items, reference(stock, items))) < CLOSE


@pytest.mark.parametrize("name", TINY)
def test_bfloat16_loses_no_more_than_transformers_does(name):
    items = items_of(name, 2)
    exact = torch.cat(reference(stock_of(name), items))
    stock = torch.cat(reference(TINY[name].stock(CPU).cast(torch.bfloat16), items))
    ours = torch.cat(family_of(name).load_tower(CPU, torch.bfloat16).embed(items))
    assert ours.dtype == torch.bfloat16
    assert error(ours, exact) < 1.5 * error(stock, exact)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_checkpoint_on_disk_matches_transformers(name, tmp_path):
    family = open_family(ModelConfig(str(write_checkpoint(name, tmp_path))))
    stock = STOCK[name](family.checkpoint.config).eval()
    stock.restore(family.checkpoint.tensors(stock.stored()))
    tower, random = family.load_tower(CPU, torch.float32), np.random.default_rng(0)
    images = [
        family.prepare(random.integers(0, 256, (height, width, 3), np.uint8), MediaInfo("", "image", width, height))
        for height, width in [(64, 200), (150, 90), (33, 47)]
    ]
    assert max(errors(tower, images, reference(stock, images))) < CLOSE
    if "audio" in family.kinds:
        clips = [
            family.prepare(random.uniform(-1, 1, samples).astype(np.float32), MediaInfo("", "audio", samples, 1))
            for samples in (4000, 16_001)
        ]
        assert max(errors(tower, clips, reference(stock, clips))) < CLOSE


@pytest.mark.weights
def test_real_smolvlm_weights_match_transformers():
    from skimage import data

    family = open_family(ModelConfig("HuggingFaceTB/SmolVLM-256M-Instruct", max_tiles=1))
    stock = STOCK["smolvlm"](family.checkpoint.config).eval()
    stock.restore(family.checkpoint.tensors(stock.stored()))
    items = [family.prepare(data.astronaut(), MediaInfo("", "image", 512, 512))]
    assert max(errors(family.load_tower(CPU, torch.float32), items, reference(stock, items))) < 10 * CLOSE


@pytest.mark.parametrize("name", ONE_CASE_A_FAMILY)
def test_every_missing_weight_is_named(name):
    family = family_of(name)
    whole = family.weights
    for missing in whole:
        family.weights = {key: weight for key, weight in whole.items() if key != missing}
        with pytest.raises(MmpipeError, match=f"lacks the encoder weight {missing}"):
            family.load_tower(CPU, torch.float32)


@pytest.mark.parametrize("name", ONE_CASE_A_FAMILY)
def test_an_unexpected_weight_is_named(name):
    family = family_of(name)
    extra = next(iter(family.weights)) + "_scale"
    family.weights[extra] = torch.ones(1)
    with pytest.raises(MmpipeError, match=f"unexpected encoder weight {extra}"):
        family.load_tower(CPU, torch.float32)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda weight: weight[1:], r"has shape \[143, 144\], but .* implies \[144, 144\]"),
        (lambda weight: weight.to(torch.float8_e4m3fn), "is quantised .* encoder.mode: engine"),
    ],
)
def test_a_weight_of_another_shape_or_type_is_refused(damage, message):
    family, name = family_of("qwen3_5"), "model.visual.blocks.1.attn.proj.weight"
    family.weights[name] = damage(family.weights[name])
    with pytest.raises(MmpipeError, match=f"{name} .*{message}"):
        family.load_tower(CPU, torch.float32)


def test_an_unknown_activation_is_refused():
    family = family_of("smolvlm")
    config = family.checkpoint.config
    family.checkpoint.config = config | {"vision_config": config["vision_config"] | {"hidden_act": "silu"}}
    with pytest.raises(MmpipeError, match="activation is silu"):
        family.load_tower(CPU, torch.float32)


@pytest.mark.slow
def test_towers_import_no_heavy_framework():
    modules = ", ".join([*(f"pipeline.models.{name}.tower" for name in FAMILIES), "pipeline.models.towers.runner"])
    code = f"import sys, {modules}; print(sorted(sys.modules.keys() & {{'transformers', 'vllm', 'ray'}}))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
