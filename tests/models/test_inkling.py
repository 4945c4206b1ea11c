"""Inkling against vLLM's own renderer and processors."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import PreTrainedTokenizerFast
from vllm.renderers.inkling_encoding import render_inkling_messages
from vllm.transformers_utils.processors import inkling as stock

from pipeline.errors import ConfigError, RowError
from pipeline.models.inkling.lanczos import enlarge
from pipeline.records import SLOT, MediaInfo
from tests.models.support import AUDIO, IMAGE, edit_json, load, noise, says, sized
from tests.support.checkpoints import write_checkpoint

SIZES = [(1, 1), (300, 3), (2000, 5), (20, 20), (19, 21), (40, 80), (333, 217), (1025, 31), (61, 2300)]
CONVERSATIONS = [
    [says("user", "Describe this photo.")],
    [says("system", "Be brief.")],
    [says("system", "a"), says("developer", "b"), says("user", IMAGE, "and", "", AUDIO, "?")],
    [says("user", AUDIO), says("assistant", "a dog"), says("system", "late"), says("user", IMAGE, IMAGE)],
]


def clip(samples):
    return MediaInfo("key", "audio", samples, 1)


@pytest.mark.parametrize(("effort", "value"), [(None, 0.9), ("none", 0.0), ("max", 0.99), (0, 0), (0.456, 0.456)])
def test_chat_matches_vllm(family, tiny, effort, value):
    inkling = family("inkling", chat_template_kwargs={} if effort is None else {"reasoning_effort": effort})
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(tiny("inkling") / "tokenizer.json"))
    reference = SimpleNamespace(encode_text=tokenizer.encode, encode_special=tokenizer.convert_tokens_to_ids)
    for messages in CONVERSATIONS:
        kinds = (part["type"] for message in messages for part in message["content"] if "text" not in part)
        ids = [inkling.placeholder(next(kinds))[0] if t == SLOT else t for t in inkling.encode_chat(messages)]
        assert ids == render_inkling_messages(messages, reference, reasoning_effort=value)


@pytest.mark.parametrize("variables", [{"reasoning_effort": 1}, {"reasoning_effort": "lots"}, {"effort": 0}])
def test_a_wrong_effort_is_refused(family, variables):
    with pytest.raises(ConfigError, match="reasoning_effort"):
        family("inkling", chat_template_kwargs=variables)


def test_images_match_vllm(family):
    inkling = family("inkling")
    for size in SIZES:
        prepared, layout = inkling.prepare(noise(*size), sized(*size)), inkling.layout(sized(*size))
        seen = stock.InklingImageProcessor().preprocess([Image.fromarray(noise(*size))])
        assert prepared.rows == layout.rows == seen["num_patches"][0]

        rows, columns = prepared.grid
        canvas = np.full((rows * 40, columns * 40, 3), -1, np.float32)
        height, width = prepared.enlarged
        canvas[:height, :width] = enlarge(torch.tensor(prepared.data), height, width)
        mean, std = np.float32(inkling.image_mean), np.float32(inkling.image_std)
        values = (canvas * np.float32(1 / 255) - mean) / std
        patches = torch.from_numpy(values).view(rows, 40, columns, 40, 3).transpose(1, 2).flatten(0, 1)
        levels = (patches.bfloat16().float() - seen["vision_patches_bthwc"][:, 0]).abs() * torch.tensor(255 * std)
        assert levels.max() < 1.1 and levels.mean() < 0.001, size  # a step of bfloat16 is up to a level


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("times", [(1, 1), (2, 2), (1, 1.37), (1.003, 1), (7.3, 3)])
def test_the_tower_enlarges_exactly_as_pillow_does(size, times):
    image = noise(*size)
    width, height = (round(side * factor) for side, factor in zip(size, times, strict=True))
    expected = Image.fromarray(image).resize((width, height), Image.Resampling.LANCZOS)
    assert np.array_equal(enlarge(torch.tensor(image), height, width), expected)


@pytest.mark.parametrize("settings", [{}, {"max_pixels": 90_000}, {"min_pixels": 1}, {"min_pixels": 70_000}])
def test_vllm_lays_out_a_fitted_image_as_we_do(family, settings):
    inkling = family("inkling", **settings)
    for size in [*SIZES, (79, 41), (2047, 39), (2600, 1900)]:
        height, width, _ = inkling.fit_for_stock(np.zeros((size[1], size[0], 3), np.uint8), sized(*size)).shape
        width, height = stock._scaled_image_dimensions(width, height, 2.0, 2048)
        assert inkling.layout(sized(*size)).grid == (-(-height // 40), width // 40 + 1), size


def test_min_pixels_replaces_the_doubling(family):
    image, info = noise(200, 100), sized(200, 100)
    assert family("inkling").prepare(image, info).enlarged == (200, 400)
    untouched = family("inkling", min_pixels=1).prepare(image, info)
    assert np.array_equal(untouched.data, image) and untouched.enlarged == (100, 200)
    assert family("inkling", min_pixels=180_000).prepare(image, info).enlarged == (300, 600)
    assert family("inkling", max_pixels=5000).prepare(image, info).data.shape == (50, 100, 3)


@pytest.mark.parametrize("samples", [1, 799, 800, 801, 16_000, 100_001])
def test_audio_levels_match_vllm(family, samples):
    inkling, time = family("inkling"), np.arange(samples) / 16_000
    hiss = np.random.default_rng(samples).normal(size=samples) * np.geomspace(1e-5, 0.3, samples)
    sound = (0.4 * np.sin(2 * np.pi * (200 + 500 * time) * time) + hiss).astype(np.float32)
    for wave in (sound, np.zeros_like(sound)):
        prepared = inkling.prepare(wave, clip(samples))
        expected = stock.InklingAudioFeatureExtractor()([wave])["dmel_bins"][0].numpy()
        assert prepared.data.dtype == np.uint8 and prepared.data.shape == expected.shape
        assert prepared.rows == inkling.layout(clip(samples)).rows == len(expected)
        # Two FFTs round differently, which can tip a value that lies on the edge of a level.
        assert np.abs(prepared.data - expected).max() <= 1
        assert np.mean(prepared.data != expected) < 0.001


def test_a_clip_is_refused_beyond_ten_minutes(family):
    assert family("inkling").layout(clip(600 * 16_000)).rows == 12_000
    with pytest.raises(RowError, match="600 s"):
        family("inkling").layout(clip(600 * 16_000 + 1))


def test_the_publishers_config_gets_vllms_embedding_tokens(tmp_path):
    folder = write_checkpoint("inkling", tmp_path, towers=("audio",))
    edit_json(folder / "config.json", lambda config: config.pop("audio_token_id"))
    layout = load(folder).layout(clip(1600))
    assert layout.token_ids == (*load(folder).placeholder("audio"), stock.AUDIO_TOKEN_ID, stock.AUDIO_TOKEN_ID)


@pytest.mark.parametrize("towers", [(), ("audio",)])
def test_a_missing_tower_refuses_its_media(tiny, towers):
    inkling = load(tiny("inkling", towers=towers))
    assert inkling.kinds == towers
    assert SLOT not in inkling.encode_chat([says("user", "Hello")])
    with pytest.raises(RowError, match="takes no image"):
        inkling.encode_chat([says("user", IMAGE)])
    with pytest.raises(ConfigError, match="takes no images"):
        load(tiny("inkling", towers=towers), max_pixels=50_000)
