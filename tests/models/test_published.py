"""Published chat templates and configs against transformers. They are not ours to ship, so these may be skipped.

MMPIPE_PUBLISHED names a folder that holds a folder of such files for each model. No weights or tokenizers are needed.
"""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig, PreTrainedTokenizerFast

from pipeline.config.model import ModelConfig
from pipeline.models import open_family
from pipeline.models.chat import TemplateChat
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.generic.family import Generic
from pipeline.models.inkling.chat import InklingChat
from pipeline.models.tokenizer import open_tokenizer
from tests.models.support import IMAGE, says, sized
from tests.support.checkpoints.parts import PATTERN, write_tokenizer

ROOT = os.environ.get("MMPIPE_PUBLISHED")
FOLDERS = sorted(path.parent for path in Path(ROOT).glob("*/chat_template.*")) if ROOT else []
QUESTION = says("user", IMAGE, "What is this?")
CONVERSATIONS = [
    [says("user", "Hello")],
    [QUESTION],
    [says("system", "Be brief."), QUESTION],
    [says("system", "Be brief."), QUESTION, says("assistant", "A cat."), says("user", "And ", IMAGE, " this?")],
]

pytestmark = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def with_tokenizer(folder, copy):
    """The checkpoint with a small tokenizer that has its template's markers, and the same in transformers."""
    shutil.copytree(folder, copy, copy_function=shutil.copyfile)
    copy.chmod(0o700)
    [path] = copy.glob("chat_template.*")
    template = json.loads(path.read_text())["chat_template"] if path.suffix == ".json" else path.read_text()
    markers = sorted({"<bos>", "<eos>", *re.findall(r"<[|/]?\w+\|?>|\[gMASK\]", template)})
    write_tokenizer(copy, markers, pattern=PATTERN, bos_token="<bos>", eos_token="<eos>")
    if not (copy / "config.json").exists():
        (copy / "config.json").write_text("{}")
    files = {"tokenizer_file": str(copy / "tokenizer.json"), "chat_template": template}
    return Checkpoint.open(str(copy)), PreTrainedTokenizerFast(**files, bos_token="<bos>", eos_token="<eos>")


def as_published(messages):
    """Model cards give a turn as a string unless it holds media."""
    return [turn if IMAGE in turn["content"] else turn | {"content": turn["content"][0]["text"]} for turn in messages]


def test_prompts_are_transformers_own(folder, tmp_path):
    checkpoint, reference = with_tokenizer(folder, tmp_path / "model")
    tokenizer = open_tokenizer(checkpoint, False)
    inkling = checkpoint.config.get("model_type") == "inkling_mm_model"

    def open_chat(variables):
        return InklingChat(tokenizer, variables) if inkling else TemplateChat(checkpoint, tokenizer, variables)

    def render(messages, **variables):
        text = reference.apply_chat_template(messages, tokenize=False, **variables)
        # Inkling's layout adds its rows' token, and mmpipe spells an effort of zero as vLLM does.
        return text.replace("<|unused_200054|>", "").replace("level: 0<", "level: 0.0<")

    def tokens(text):
        return reference.encode(text, add_special_tokens=False)

    for variables in ({}, *map(open_chat({}).thinking_variables, (True, False))):
        chat = open_chat(variables)
        for messages in CONVERSATIONS:
            texts = [
                render(form, add_generation_prompt=True, **variables) for form in (as_published(messages), messages)
            ]
            assert chat.encode(messages) in [tokens(text) for text in texts if "'type'" not in text], texts
        text = render(as_published([QUESTION, says("assistant", "yes")]), **variables)
        prompt = chat.encode([QUESTION])
        ours = prompt[: len(prompt) - chat.overlap] + chat.encode_answer("yes")
        assert tokens(text)[: len(ours)] == ours, text


def test_the_context_is_transformers_own(folder, tmp_path):
    checkpoint, _ = with_tokenizer(folder, tmp_path / "model")
    if not checkpoint.config:
        pytest.skip("This revision has only a template.")
    config = AutoConfig.from_pretrained(folder)
    # Transformers 5.25 does not pass the values of GLM-4.1V's flat config on to its text config.
    expected = getattr(config, "max_position_embeddings", None) or config.get_text_config().max_position_embeddings
    assert Generic(checkpoint, ModelConfig(str(folder))).context_length == expected


def test_qwens_configs_open_as_their_families(folder, tmp_path):
    checkpoint, _ = with_tokenizer(folder, tmp_path / "model")
    if not checkpoint.config.get("model_type", "").startswith("qwen"):
        pytest.skip("This is no Qwen.")
    family, config = open_family(ModelConfig(str(tmp_path / "model"))), AutoConfig.from_pretrained(folder)
    vision = config.vision_config
    taps = getattr(vision, "deepstack_visual_indexes", ())
    assert family.has_tower and config.model_type.startswith(family.name)
    assert family.embedding_width == vision.out_hidden_size * (1 + len(taps))
    assert family.context_length == config.get_text_config().max_position_embeddings
    assert family.layout(sized(448, 448)).token_ids == (config.image_token_id,) * (224 // vision.patch_size) ** 2
