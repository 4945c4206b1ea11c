import json

import pyarrow as pa
import pytest

from tests.sources.helpers import Read, b64, data_uri, jsonl, key, parquet, png, write

IMAGE = {"type": "image"}


def text(value):
    return {"type": "text", "text": value}


def picture(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def turn(role, *content):
    return {"role": role, "content": list(content)}


@pytest.fixture
def read(tmp_path):
    for seed in range(2):
        write(tmp_path / f"{seed}.png", png(seed))
    return lambda *rows: Read(write(tmp_path / "a.jsonl", jsonl(rows)))


def test_a_chat_is_answered_at_its_last_user_turn(read):
    messages = [
        {"role": "developer", "content": "Be brief."},
        turn("user", text("This"), picture(data_uri(1)), text("or <image>?"), picture("0.png")),
        {"role": "assistant", "content": "That."},
        {"role": "user", "content": "Why?"},
        turn("assistant", text("The reference answer."), picture("gone.png")),
    ]
    result = read({"messages": messages}, {"messages": [{"role": "user", "content": "What is <image>?"}]})
    assert result.messages == [
        [
            turn("system", text("Be brief.")),
            turn("user", text("This"), IMAGE, text("or <image>?"), IMAGE),
            turn("assistant", text("That.")),
            turn("user", text("Why?")),
        ],
        [turn("user", text("What is <image>?"))],
    ]
    assert result.fetch() == [[png(1), png(0)], []]
    assert "The reference answer." in str(result.columns)
    assert "base64" not in str(result.columns)


def test_a_batch_request_keeps_its_id_and_settings(read):
    body = {"model": "any", "messages": [turn("user", picture("1.png"))], "max_completion_tokens": 9, "stop": "."}
    result = read(
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body | {"temperature": 0, "n": 1}},
        {"custom_id": "b", "body": {"instructions": "Hush.", "input": "Hi"}},
        {"custom_id": "c", "body": body | {"top_p": 7}},
        {"custom_id": "d", "body": body | {"response_format": {"type": "json_object"}}},
    )
    assert result.column("custom_id") == list("abcd")
    assert json.loads(result.rows[0]["sampling"]) == {"max_tokens": 9, "temperature": 0, "stop": ["."]}
    assert result.keys[0] == [key(1)]
    assert result.messages[1] == [turn("system", text("Hush.")), turn("user", text("Hi"))]
    assert "top_p" in result.errors[0]
    assert "response_format" in result.errors[1]


def test_llava_slots_place_the_rows_images(read):
    def llava(question, **media):
        return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": "Yes"}], **media}

    result = read(
        llava("<image>\nRed?", image="0.png"),
        llava("Is <image> like <image>", image=["1.png", "0.png"]),
        llava("No slot", image="1.png"),
        llava("<image><image>", image="1.png"),
        llava("<image>"),
    )
    assert result.messages[:3] == [
        [turn("user", IMAGE, text("Red?"))],
        [turn("user", text("Is "), IMAGE, text(" like "), IMAGE)],
        [turn("user", IMAGE, text("No slot"))],
    ]
    assert result.keys[:3] == [[key(0)], [key(1), key(0)], [key(1)]]
    assert result.codes[3:] == ["bad_conversation"] * 2


def test_a_plain_prompt_stays_text(read):
    result = read({"image": "0.png", "prompt": '{"a": "<image>"} {{ x }}'}, {"image": "0.png", "prompt": " "})
    assert result.messages == [[turn("user", IMAGE, text('{"a": "<image>"} {{ x }}'))], None]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([turn("system", text("Hi"))], "no user turn"),
        ([turn("tool", text("Hi"))], "'tool'"),
        ([turn("user", {"type": "video_url", "video_url": "a.mp4"})], "video_url"),
        ([{"role": "user"}], "no content"),
        ([turn("user", picture(""))], "empty"),
    ],
)
def test_a_malformed_conversation_names_the_cause(read, messages, cause):
    assert cause in read({"messages": messages}).errors[0]


def test_conversations_in_parquet(tmp_path):
    typed = [[turn("user", text("See"), IMAGE)]]
    write(tmp_path / "a.parquet", parquet({"messages": typed, "images": [[{"bytes": png(0), "path": None}]]}))
    inline = [turn("user", text("See"), picture(data_uri(1)))]
    write(tmp_path / "b.parquet", parquet({"messages": [inline]}))
    write(tmp_path / "c.parquet", parquet({"messages": [json.dumps(inline)]}))
    read = Read(tmp_path)
    assert read.messages == typed * 3
    assert read.fetch() == [[png(0)], [png(1)], [png(1)]]
    assert pa.types.is_list(read.scans[1].table["input.messages"].type)
    assert b64(png(1)) not in str(read.columns)


def test_tags_must_match_a_column_of_pictures(read):
    def chat(question, *images):
        return {"messages": [{"role": "user", "content": question}], "images": list(images)}

    result = read(chat("<image>Red?", "0.png"), chat("<image> or <image>?", "0.png"), chat("<image>"), chat("Hi"))
    assert result.codes == [None, "bad_conversation", "bad_conversation", None]
    assert "2 media slot(s), but the row has 1 file(s)" in result.errors[0]
    clip = read({"conversations": [{"from": "human", "value": "<video>\nWhat moves?"}], "video": "v_123"})
    assert "no video is read" in clip.errors[0]


QUESTION = [turn("user", IMAGE, text("Red?"))]
BRIEF = [turn("system", text("Be brief.")), *QUESTION]
ANTHROPIC = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": b64(png(1))}}
GEMINI = {"parts": [{"inlineData": {"mimeType": "image/png", "data": b64(png(1))}}, {"text": "Red?"}]}
LAYOUTS = {
    "img tags": ({"conversations": [{"from": "user", "value": "<img>1.png</img>Red?"}]}, QUESTION, None),
    "typed values": (
        {"messages": [turn("user", {"type": "image", "value": data_uri(1)}, {"type": "text", "value": "Red?"})]},
        QUESTION,
        None,
    ),
    "ollama": ({"messages": [{"role": "user", "content": "Red?", "images": [b64(png(1))]}]}, QUESTION, None),
    "sharegpt": (
        {"system": "Be brief.", "conversations": [{"from": "human", "value": "<image>Red?"}], "images": ["1.png"]},
        BRIEF,
        None,
    ),
    "swift": (
        {"query": "Sure?", "history": [["<image>Red?", "Yes."]], "response": "No.", "images": ["1.png"]},
        [*QUESTION, turn("assistant", text("Yes.")), turn("user", text("Sure?"))],
        None,
    ),
    "anthropic": (
        {
            "params": {
                "model": "any",
                "max_tokens": 9,
                "system": "Be brief.",
                "messages": [turn("user", ANTHROPIC, text("Red?"))],
            }
        },
        BRIEF,
        {"max_tokens": 9},
    ),
    "gemini": (
        {
            "request": {
                "contents": [GEMINI],
                "system_instruction": {"parts": [{"text": "Be brief."}]},
                "generationConfig": {"maxOutputTokens": 9, "stopSequences": ["."]},
            }
        },
        BRIEF,
        {"max_tokens": 9, "stop": ["."]},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_layouts_give_the_same_conversation(tmp_path, read, layout):
    row, messages, sampling = LAYOUTS[layout]
    for result in (read(row), Read(write(tmp_path / "a.parquet", parquet(pa.Table.from_pylist([row]))))):
        assert (result.messages, result.fetch()) == ([messages], [[png(1)]])
        assert json.loads(result.rows[0]["sampling"] or "null") == sampling
        assert b64(png(1)) not in str(result.columns)


def test_common_words_are_not_always_a_request(read):
    result = read({"query": "red cups", "params": {"input": "x"}, "request": '{"cut', "system": "iOS"})
    assert (result.messages, result.errors) == ([None], [])


@pytest.mark.parametrize(
    ("name", "value", "named"),
    [
        ("text", {"format": {"type": "json_object"}}, "text.format"),
        ("logprobs", True, "logprobs"),
        ("functions", [{"name": "f"}], "functions"),
        ("reasoning_effort", "low", "reasoning_effort"),
        ("previous_response_id", "resp_1", "previous_response_id"),
        ("next_years_field", 3, "next_years_field"),
    ],
)
def test_a_batch_field_is_an_error_unless_it_is_known_to_be_harmless(read, name, value, named):
    body = {"input": "Hi", "store": True, "metadata": {"a": 1}, "logprobs": False, "text": {"format": {"type": "text"}}}
    result = read({"url": "/v1/responses", "body": body}, {"url": "/v1/responses", "body": body | {name: value}})
    assert result.codes == [None, "unsupported_setting"]
    assert f"sets {named}," in result.errors[0]


@pytest.mark.parametrize(("url", "body"), [("/v1/embeddings", {"input": "Hi"}), ("/v1/completions", {"prompt": "Hi"})])
def test_a_request_to_another_endpoint_is_an_error(read, url, body):
    assert url in read({"url": url, "body": body}).errors[0]
