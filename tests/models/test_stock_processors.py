"""Token ids and pixels against each family's stock processor."""

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from tests.models.support import FAMILIES, IMAGE, SMOLVLM, load, noise, says, sized

AWKWARD = [(1, 1), (300, 3), (3, 300), (2000, 5), (5, 2000)]
EDGES = [(27, 28), (48, 80), (56, 56), (57, 112), (64, 64), (65, 63), (128, 129), (256, 255), (640, 480)]
RANDOM = [tuple(size) for size in np.random.default_rng(0).integers(2, 500, (30, 2)).tolist()]
SIZES = [*AWKWARD, *EDGES, *RANDOM, (1500, 1100)]


def stock(processor, family, messages, images):
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return processor(
        text=text,
        images=[Image.fromarray(image) for image in images] or None,
        add_special_tokens=False,
        return_tensors="pt",
        **family.processor_kwargs,
    )


def stock_pixels(family, seen):
    """The stock processor's tensor, put back into the shape and levels of `Prepared.data`."""
    values = seen["pixel_values"].float()
    if "image_grid_thw" in seen:
        (_, rows, columns), side = seen["image_grid_thw"][0].tolist(), family.patch_size
        patches = values.view(rows // 2, columns // 2, 2, 2, 3, 2, side, side)[:, :, :, :, :, 0]
        values = patches.permute(0, 2, 5, 1, 3, 6, 4).reshape(rows * side, columns * side, 3)
    elif family.name == "kimi_vl":
        rows, columns = seen["image_grid_hws"][0].tolist()
        values = values.view(rows, columns, 3, 14, 14).permute(0, 3, 1, 4, 2).reshape(rows * 14, -1, 3)
    else:
        values = values.flatten(0, -4).permute(0, 2, 3, 1)
    return ((values.numpy() * family.image_std + family.image_mean) * 255).round()


def check_sizes(family, processor, sizes, levels):
    messages = [says("user", IMAGE, "Describe this photo.")]
    for width, height in sizes:
        image, info = noise(width, height), sized(width, height)
        seen = stock(processor, family, messages, [family.fit_for_stock(image, info)])
        ids, [(_, layout)] = family.expand(family.encode_chat(messages), [info])
        assert ids == seen["input_ids"][0].tolist(), (width, height)

        prepared, expected = family.prepare(image, info), stock_pixels(family, seen)
        assert (prepared.rows, prepared.grid) == (layout.rows, layout.grid)
        assert prepared.data.dtype == np.uint8 and prepared.data.flags.c_contiguous
        assert prepared.data.shape == expected.shape, (width, height)
        assert np.abs(prepared.data - expected).max() <= levels, (width, height)


# Llama 4's processor normalises in bfloat16, and Kimi-VL's resizes with Pillow: each costs one level.
@pytest.mark.parametrize(
    ("name", "settings", "levels"),
    [
        ("smolvlm", {}, 0),
        ("smolvlm", {"max_tiles": 1}, 0),
        ("smolvlm", {"max_tiles": 5}, 0),
        ("smolvlm", {"max_tiles": 36}, 0),
        ("qwen3_5", {}, 0),
        ("qwen3_5", {"max_pixels": 2000}, 0),
        ("qwen3_5", {"min_pixels": 50_000, "max_pixels": 50_000}, 0),
        ("qwen3_vl", {}, 0),
        ("qwen2_5_vl", {}, 0),
        ("qwen2_5_vl", {"max_pixels": 20_000}, 0),
        ("llama4", {}, 1),
        ("llama4", {"max_tiles": 1}, 1),
        ("llama4", {"max_tiles": 6}, 1),
        ("kimi_vl", {}, 1),
        ("kimi_vl", {"max_pixels": 20_000}, 1),
    ],
)
@pytest.mark.slow
def test_ids_and_pixels_match_over_sizes(family, tiny, name, settings, levels):
    processor = AutoProcessor.from_pretrained(tiny(name), trust_remote_code=True)
    check_sizes(family(name, **settings), processor, SIZES, levels)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("smolvlm", {"max_tiles": 4}), ("llama4", {"max_tiles": 4}), ("qwen3_5", {"max_pixels": 8192})],
)
def test_the_stock_default_differs_from_a_limited_family(family, tiny, name, settings):
    """The control: `processor_kwargs` is what makes the two agree."""
    processor = AutoProcessor.from_pretrained(tiny(name))
    limited, messages = family(name, **settings), [says("user", IMAGE)]
    seen = stock(processor, family(name), messages, [noise(640, 480)])
    assert len(limited.expand(limited.encode_chat(messages), [sized(640, 480)])[0]) < seen["input_ids"].numel()


CONVERSATIONS = [
    [says("user", "Just text: 1 < 2, [a] naïve café 猫 🙂\n\n  12  ")],
    [says("system", "Be brief."), says("user", "Compare ", IMAGE, " and ", IMAGE, "\n")],
    [says("user", IMAGE, IMAGE, "Which?"), says("assistant", "the cat"), says("user", "And ", "this", IMAGE)],
]


def check_conversations(family, processor):
    for messages in CONVERSATIONS:
        count = sum(part == IMAGE for message in messages for part in message["content"])
        sizes = [(150, 60), (40, 200), (64, 64)][:count]
        seen = stock(processor, family, messages, [noise(*size) for size in sizes])
        ids, spans = family.expand(family.encode_chat(messages), [sized(*size) for size in sizes])
        assert ids == seen["input_ids"][0].tolist()
        assert len(spans) == count
        for offset, layout in spans:
            assert tuple(ids[offset : offset + len(layout.token_ids)]) == layout.token_ids


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in FAMILIES if name != "inkling"), ("kimi_vl", {"tiktoken": True})],
)
def test_conversations_match(tiny, name, options):
    folder = tiny(name, **options)
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    check_conversations(load(folder, trust_remote_code=True), processor)


def test_the_fallback_writes_the_stock_prompt_with_one_placeholder(family, tiny):
    generic, processor = family("generic"), AutoProcessor.from_pretrained(tiny("generic"))
    messages = [says("user", IMAGE, "Describe this photo.")]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids, _ = generic.expand(generic.encode_chat(messages), [sized(90, 50)])
    assert ids == processor.tokenizer.encode(text)
    assert ids[0] == processor.tokenizer.bos_token_id
    assert generic.placeholder("image") == (processor.image_token_id,)


@pytest.mark.weights
@pytest.mark.parametrize("max_tiles", [None, 1])
def test_real_smolvlm_matches(max_tiles):
    family = load(SMOLVLM, max_tiles=max_tiles)
    processor = AutoProcessor.from_pretrained(family.checkpoint.folder(weights=False))
    check_sizes(family, processor, [(1, 1), (300, 3), (2000, 5), (640, 480), (333, 1001)], levels=0)
    check_conversations(family, processor)


def test_pillow_stands_in_where_torch_lacks_lanczos(family, monkeypatch):
    smolvlm, image, info = family("smolvlm"), noise(300, 200), sized(300, 200)
    with_torch = smolvlm.prepare(image, info).data
    monkeypatch.setattr("pipeline.models.pixels._torch_has_lanczos", lambda: False)
    monkeypatch.delattr(torch.nn.functional, "interpolate")
    assert np.abs(smolvlm.prepare(image, info).data.astype(int) - with_torch).max() <= 2


def test_kimi_shrinks_a_strip_that_the_stock_processor_refuses(family, tiny):
    processor = AutoProcessor.from_pretrained(tiny("kimi_vl"), trust_remote_code=True)
    with pytest.raises(ValueError, match="too many patches"):
        processor.image_processor([Image.fromarray(noise(9000, 20))])
    check_sizes(family("kimi_vl"), processor, [(9000, 20), (1, 7141), (60_000, 1)], levels=0)
