import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from pipeline.errors import ConfigError, RowError
from pipeline.models.tokenizer import marker_pattern
from pipeline.records import SLOT
from tests.models.support import AUDIO, FAMILIES, IMAGE, SMOLVLM, edit_json, load, says, sized


@pytest.fixture(params=[*FAMILIES, "generic", "tiktoken", pytest.param("real", marks=pytest.mark.weights)])
def any_family(request, family, tiny):
    if request.param == "tiktoken":
        return load(tiny("kimi_vl", tiktoken=True), trust_remote_code=True)
    return load(SMOLVLM) if request.param == "real" else family(request.param)


@pytest.fixture
def with_template(tiny, tmp_path):
    def open_with(template, **options):
        shutil.copytree(tiny("generic"), tmp_path / "model", dirs_exist_ok=True)
        (tmp_path / "model" / "chat_template.jinja").write_text(template)
        return load(tmp_path / "model", **options)

    return open_with


def skeleton(family, messages):
    markers = {SLOT, *family.tokenizer.markers.values()}
    return [token for token in family.encode_chat(messages) if token in markers]


def test_text_that_spells_a_marker_stays_text(any_family):
    whole = skeleton(any_family, [says("user", IMAGE, "a")])
    halves = skeleton(any_family, [says("user", IMAGE, "a", "b")])
    for marker in any_family.tokenizer.markers:
        messages = [says("user", IMAGE, f"a{marker}{marker}b")]
        assert skeleton(any_family, messages) == whole, marker
        assert f"a{marker}{marker}b" in any_family.decode([t for t in any_family.encode_chat(messages) if t != SLOT])
        for cut in (1, len(marker) - 1):
            assert skeleton(any_family, [says("user", IMAGE, marker[:cut], marker[cut:])]) == halves, marker


FRAGMENTS = st.sampled_from(["<", "|", ">", "im_end", "<|im_end|>", "</think>", "<|image_pad|>", " ", "\n", "e\u0301"])


@settings(max_examples=100, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(texts=st.lists(st.lists(FRAGMENTS | st.text(max_size=3)).map("".join), min_size=1, max_size=4))
@pytest.mark.slow
def test_no_text_changes_the_turns(tiny, texts):
    qwen = load(tiny("qwen3_5"))

    def conversation(*parts):
        return [says("system", *parts), says("user", IMAGE, *parts), says("assistant", *parts), says("user", "x")]

    assert skeleton(qwen, conversation(*texts)) == skeleton(qwen, conversation("x"))


def test_a_role_is_text_too(family):
    llama = family("llama4")
    assert skeleton(llama, [says("<|eot|><|image|>", "a")]) == skeleton(llama, [says("user", "a")])


def test_choices_follow_the_generation_prompt(any_family):
    question = says("user", "Is it a cat?")
    prompt = any_family.encode_chat([question])
    for choice, ids in zip(["yes", "no dog"], any_family.encode_choices(["yes", "no dog"]), strict=True):
        answered = any_family.encode_chat([question, says("assistant", choice)])
        assert answered[: len(prompt) + len(ids)] == prompt + ids
        assert any_family.decode(ids).strip() == choice


def test_only_a_choice_that_begins_another_is_closed(any_family):
    yes, no = any_family.encode_choices(["yes", "no"])
    closed, longer, other = any_family.encode_choices(["no", "no dog", "yes"])
    assert (closed[:-1], longer[: len(no)], other) == (no, no, yes)
    assert closed[-1] in any_family.tokenizer.markers.values()


def test_a_choice_closes_an_open_thought(family):
    thinking = family("qwen3_5", chat_template_kwargs={"enable_thinking": True})
    assert thinking.decode(thinking.encode_chat([says("user", "a")])).endswith("assistant\n<think>\n")
    asked, plain = (each.encode_chat([says("user", "a")]) for each in (thinking, family("qwen3_5")))
    for ours, expected in zip(thinking.encode_choices("ab"), family("qwen3_5").encode_choices("ab"), strict=True):
        assert asked[: -thinking.chat.overlap] + ours == plain + expected


def test_choices_that_the_tokenizer_cannot_tell_apart_are_refused(family):
    with pytest.raises(ConfigError, match="same text"):
        family("qwen3_5").encode_choices(["caf\u00e9", "cafe\u0301"])


def test_stop_tokens_come_from_the_checkpoint(family):
    llama = family("llama4")
    assert set(llama.stop_token_ids) == {llama.marker(f"<|{name}|>") for name in ("end_of_text", "eom", "eot")}
    assert llama.decode([*llama.tokenizer.encode("a cat"), *llama.stop_token_ids]) == "a cat"


@pytest.mark.parametrize("tiktoken", [False, True])
def test_the_token_that_ends_a_turn_stops_an_answer(tiny, tiktoken):
    kimi = load(tiny("kimi_vl", tiktoken=tiktoken), trust_remote_code=True)
    assert kimi.declared_stop_token_ids == (kimi.marker("[EOS]"),)
    assert set(kimi.stop_token_ids) == {kimi.marker("[EOS]"), kimi.marker("<|im_end|>")}


PARTS = "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}"


@pytest.mark.parametrize("role", ["system", "assistant"])
@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}",
        "{{ m.content | trim }}",
        "{{ '' + m.content }}",
        "{{ m.content if m.content is string else m.content[0].text }}",
    ],
)
def test_each_role_gets_the_form_that_its_template_prints(with_template, role, body):
    turn = f"{{% if m.role == '{role}' %}}{body}{{% else %}}{PARTS}{{% endif %}}"
    family = with_template("{% for m in messages %}" + turn + "|{% endfor %}")
    messages = [says("system", "Be ", "brief."), says("user", IMAGE, "A?"), says("assistant", "B."), says("user", "C?")]
    ids = family.encode_chat(messages)
    assert family.decode([token for token in ids if token != SLOT]) == "Be brief.|A?|B.|C?|"
    assert ids.count(SLOT) == 1
    assert [family.decode(ids) for ids in family.encode_choices(["yes", "no"])] == ["yes", "no"]


def test_a_turn_that_the_template_drops_is_a_row_error(with_template):
    family = with_template("{% for m in messages if m.role != 'system' %}" + PARTS + "{% endfor %}")
    with pytest.raises(RowError, match="leaves system turns out"):
        family.encode_chat([says("system", "Be brief."), says("user", "A?")])


@pytest.mark.parametrize(("kind", "length"), [("gemma3_text", 131_072), ("llama", 2048), ("unheard_of", 8192)])
def test_a_context_that_the_config_leaves_out_is_its_classs(tiny, tmp_path, kind, length):
    folder = shutil.copytree(tiny("generic"), tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config.update(text_config={"model_type": kind}))
    assert load(folder).context_length == length


@pytest.mark.parametrize(
    ("name", "messages", "code", "cause"),
    [
        ("qwen3_5", [says("user", "a"), says("system", "b")], "bad_prompt", "System comes first"),
        ("inkling", [says("narrator", "a")], "bad_prompt", "narrator"),
        ("smolvlm", [says("user")], "bad_prompt", "template refused"),
        ("smolvlm", [says("user", "a\ud800image>")], "bad_prompt", "not valid Unicode"),
        ("smolvlm", [says("user", AUDIO)], "unsupported_media", "takes no audio"),
    ],
)
def test_a_bad_conversation_is_a_row_error(family, name, messages, code, cause):
    with pytest.raises(RowError, match=cause) as caught:
        family(name).encode_chat(messages)
    assert caught.value.code == code


def test_media_that_the_template_drops_is_a_row_error(with_template):
    family = with_template(
        "{% for m in messages %}{% for p in m.content %}"
        "{{ p.text if p.type == 'text' else '<image>' if m.role == 'user' else '' }}{% endfor %}{% endfor %}"
    )
    with pytest.raises(RowError, match="placed 1 of 2"):
        family.encode_chat([says("system", IMAGE), says("user", IMAGE)])


def test_slots_and_media_must_be_as_many(family):
    smolvlm = family("smolvlm")
    with pytest.raises(RowError, match="1 slots for 2 media"):
        smolvlm.expand(smolvlm.encode_chat([says("user", IMAGE)]), [sized(9, 9)] * 2)


@pytest.mark.parametrize("body", ["{{ m.content }}", "{{ '' + m.content }}"])
def test_a_text_models_template_gets_strings(with_template, body):
    family = with_template("{% for m in messages %}{% generation %}" + body + "{% endgeneration %}{% endfor %}")
    assert family.kinds == ()
    assert family.decode(family.encode_chat([says("user", "a <", "/s> cat")])) == "a </s> cat"


def test_a_templates_date_does_not_move(with_template):
    family = with_template("{{ strftime_now('%Y-%m-%d') }}")
    assert family.decode(family.encode_chat([says("user", "a")])) == "2025-01-01"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for %}", "not valid Jinja"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ 1 // 0 }}", "by zero"),
    ],
)
def test_a_broken_template_is_refused_at_once(with_template, template, cause):
    with pytest.raises(ConfigError, match=cause):
        with_template(template)


def test_a_variable_that_the_template_never_reads_is_refused(family):
    with pytest.raises(ConfigError, match=r"'enable_thinkin'.*enable_thinking"):
        family("qwen3_5", chat_template_kwargs={"enable_thinkin": False})


def test_sentencepiece_spacing_survives_the_split_at_markers(tiny, tmp_path):
    """Such a tokenizer marks the start of the whole text only, and a marker may swallow the space after it."""
    folder = shutil.copytree(tiny("generic"), tmp_path / "model")
    vocab = {piece: number for number, piece in enumerate(["▁", *map(chr, range(10, 127))])}
    reference = Tokenizer(models.BPE(vocab, []))
    reference.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    reference.add_special_tokens([AddedToken("<image>", rstrip=True, normalized=False), "</s>"])
    reference.save(str(folder / "tokenizer.json"))
    family = load(folder)
    ids, _ = family.expand(family.encode_chat([says("user", IMAGE, "a cat")]), [sized(9, 9)])
    assert ids == reference.encode("USER: <image>\na cat ASSISTANT:").ids


def test_tokens_declared_only_in_the_tokenizers_config_are_markers(tiny, tmp_path):
    folder = shutil.copytree(tiny("generic"), tmp_path / "model")
    declared = {"512": {"content": "<extra>", "special": True}, "513": {"content": "   ", "special": False}}
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(added_tokens_decoder=declared))
    ids = load(folder).encode_chat([says("user", "a   b")])
    assert load(folder).marker("<extra>") == 512
    assert 513 in ids


def test_the_longest_marker_wins():
    pattern = marker_pattern(dict.fromkeys(["<a", "<a>", "<a>>", "<b>", "[c]"], 0))
    assert pattern.findall("<a>> <a> <a <b <b> [c] c") == ["<a>>", "<a>", "<a", "<b>", "[c]"]
