"""Chat messages, batch requests, training conversations and plain prompts, as one kind of message."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.config.names import plain_name, read_field
from pipeline.errors import RowError
from pipeline.media.containers import DOCUMENT, SETTINGS, VIDEO, Opened
from pipeline.media.sniff import kind_of_name
from pipeline.records import Message
from pipeline.sources import cells
from pipeline.sources.formats.jsonl import parse_json
from pipeline.sources.roles import Group, holds_turns, is_prompt, may_be_request, media_rank
from pipeline.sources.rows import batches

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "developer": "system"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = (
    *("image_url", "input_image", "image", "input_audio", "audio_url", "audio"),
    *("inline_data", "inlineData", "file_data", "fileData"),
)
_CONTAINER_PARTS = {"video_url": VIDEO, "video": VIDEO, "file": DOCUMENT, "input_file": DOCUMENT, "document": DOCUMENT}
_MEDIA_KEYS = (*_MEDIA_PARTS, "url", "path", "base64", "source")
_SLOT = re.compile(r"\n?<(?:image|audio)>\n?")
_VIDEO_SLOT = re.compile(r"\n?<(?:image|audio|video)>\n?")
_LINK = re.compile(r"<(img|audio)>([^<>\n]+)</\1>")


@dataclass
class RowRequest:
    """What one row asks. Each media part of `messages` stands for the next of `media`."""

    media: list[Any]
    messages: list[Message] | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    column: str | None = None  # where `messages` came from

    def messages_json(self, kinds: Sequence[Sequence[str]]) -> str | None:
        """`kinds` lists what each of `media` gave: a document or a video gives several images."""
        if self.messages is None:
            return None
        given = iter(kinds)

        def filled(part: dict[str, Any]) -> list[dict[str, Any]]:
            return [part] if part["type"] == "text" else [{"type": kind} for kind in next(given)]

        turns = [
            turn | {"content": [each for part in turn["content"] for each in filled(part)]} for turn in self.messages
        ]
        return json.dumps(turns, ensure_ascii=False)


def read_request(
    row: Mapping[str, Any], asks: Group, media: list[Any], has_column: bool, max_depth: int, opened: Opened = ()
) -> RowRequest:
    """`media` is what the row's columns hold, if the table `has_column` for any. A conversation places it."""
    sampling: dict[str, Any] = {}
    for name in asks:
        value = row[name]
        if may_be_request(name) and not holds_turns(value):
            continue
        if isinstance(value, str) and not is_prompt(name) and _holds_json(value):
            value = parse_json(value, max_depth)
        is_text = is_prompt(name) and type(value) in (str, int, float) and value == value and str(value).strip()
        if isinstance(value, dict) and (body := batches.read_body(value, name, row.get("url"))):
            turns, sampling = body
        elif isinstance(value, list) and any(isinstance(turn, dict) for turn in value):
            turns = _after_system(row, value)
        elif is_text and plain_name(name) == "query":
            turns = _after_system(row, [*_read_history(row), {"role": "user", "content": str(value)}])
        elif is_text:
            content = [*({"type": "image"} for _ in media), {"type": "text", "text": str(value)}]
            return RowRequest(media, [{"role": "user", "content": content}], column=name)
        else:
            continue
        return RowRequest(*_read_turns(turns, media, has_column, opened), sampling, name)
    return RowRequest(media)


def _after_system(row: Mapping[str, Any], turns: list[Any]) -> list[Any]:
    """A system turn in the conversation wins over the row's `system` column."""
    system = read_field(row, "system")
    if (
        not isinstance(system, str)
        or not system.strip()
        or (isinstance(turns[0], dict) and _role(turns[0]) == "system")
    ):
        return turns
    return [{"role": "system", "content": system}, *turns]


def _read_history(row: Mapping[str, Any]) -> list[Any]:
    """Earlier turns, whole or as pairs of a question and its answer."""
    history = read_field(row, "history")
    if isinstance(history, str) and re.match(r"\s*\[\s*[\[{]", history):
        history = cells.read_printed(history) or [history]
    turns: list[Any] = []
    for item in history if isinstance(history, list) else ():
        if isinstance(item, list | tuple) and len(item) == 2:
            turns += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        else:
            turns.append(item)
    return turns


def strip(value: Any, keep_media: bool) -> Any:
    """A conversation as it passes through to the output."""
    if isinstance(value, str) and _holds_json(value):
        try:
            parsed = parse_json(value, 200)
        except RowError:
            return None if "base64," in value or "://" in value else value
        stripped = _strip(parsed, keep_media)
        return value if stripped == parsed else json.dumps(stripped, ensure_ascii=False)
    return _strip(value, keep_media)


def _strip(value: Any, keep_media: bool) -> Any:
    if isinstance(value, list):
        return [_strip(item, keep_media) for item in value]
    if not isinstance(value, dict):
        return value
    return {key: (cells.strip if _is_media(key, item) else _strip)(item, keep_media) for key, item in value.items()}


def _is_media(key: str, item: Any) -> bool:
    if key in _MEDIA_KEYS or media_rank(key):
        return True
    if isinstance(item, str):
        return cells.is_inline_media(item) or cells.is_inline_container(item) or (key != "text" and cells.is_url(item))
    return isinstance(item, bytes)


def _holds_json(text: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def _bad(message: str) -> RowError:
    return RowError("bad_conversation", message)


def _read_turns(turns: Any, media: list[Any], has_column: bool, opened: Opened) -> tuple[list[Any], list[Message]]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise _bad("a conversation must be a list of turns, each with a role and content")
    messages = [_read_turn(turn, opened) for turn in turns]
    slot = _VIDEO_SLOT if VIDEO in opened and media else _SLOT
    asked = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if not asked:
        raise _bad("the conversation has no user turn")

    # <image> is a slot in LLaVA's layout, and in other chats that leave their pictures to a column.
    for message in messages:
        message["content"] = [piece for part in message["content"] for piece in _cut_at_links(part)]
    parts = [part for message in messages for part in message["content"]]
    marks = sum(len(slot.findall(part["text"])) for part in parts if part["type"] == "text")
    has_parts = any(part["type"] != "text" for part in parts)
    if any(turn.get("from") for turn in turns) or (has_column and not has_parts):
        for message in messages:
            if message["role"] == "user" or marks == len(media):
                message["content"] = [piece for part in message["content"] for piece in _cut_at_slots(part, slot)]
    if not media and not has_parts and any(_marks_video(part["text"]) for part in parts):
        raise RowError("unsupported_media", "the conversation has a <video> slot, and no video is read for it")

    parts = [part for message in messages for part in message["content"] if part["type"] != "text"]
    slots = [part for part in parts if part.get("media") is None]
    if not parts:
        slots = [{"type": "image"} for _ in media]
        messages[asked[0]]["content"][:0] = slots
    if len(slots) != len(media) if slots else len(parts) < len(media):
        raise _bad(f"the conversation has {len(slots or parts)} media slot(s), but the row has {len(media)} file(s)")
    for empty, item in zip(slots, media, strict=False):
        empty["media"] = item

    messages = messages[: asked[-1] + 1]
    used = [part.pop("media") for turn in messages for part in turn["content"] if part["type"] != "text"]
    return used, messages


def _marks_video(text: str) -> bool:
    """Where a training file puts the tag, and a question about HTML does not."""
    return (text.startswith("<video>") and text[7:8] != " ") or text.endswith("\n<video>")


def _role(turn: dict[str, Any]) -> str:
    role = str(turn.get("role") or turn.get("from") or ("user" if "parts" in turn else None)).strip().lower()
    return _ROLES.get(role, role)


def _read_turn(turn: dict[str, Any], opened: Opened) -> Message:
    if (role := _role(turn)) not in ("system", "user", "assistant"):
        raise _bad(f"a turn's role is {role[:40]!r}, not system, user or assistant")
    content = next((turn[key] for key in ("content", "value", "parts") if turn.get(key) is not None), None)
    if content is None and role == "user":
        raise _bad("a user turn has no content")
    parts = content if isinstance(content, list) else [] if content is None else [content]
    beside = (item for key in turn if role == "user" and media_rank(key) for item in cells.references(turn[key]))
    return {
        "role": role,
        "content": [
            *({"type": "image", "media": item} for item in beside),
            *(_read_part(part, opened) for part in parts),
        ],
    }


def _read_part(part: Any, opened: Opened) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        raise _bad(f"a turn's content is {str(part)[:40]}, not text or a list of parts")
    held = [key for key in ("text", *_MEDIA_PARTS) if part.get(key)]
    if not part.get("type") and "text" in held and len(held) > 1:
        raise _bad(f"a content part holds both text and {held[1]}: give each a part of its own")
    kind = part.get("type") or next(iter(held or part), None)
    text = part["text"] if part.get("text") is not None else part.get("value")
    if kind in _TEXT_PARTS and isinstance(text, str):
        return {"type": "text", "text": text}
    needs = _CONTAINER_PARTS.get(str(kind))
    if kind not in _MEDIA_PARTS and needs not in opened:
        advice = f": set {SETTINGS[needs]} to read it" if needs else ""
        raise _bad(f"a content part of type {str(kind)[:40]!r} holds no text, image or audio{advice}")
    keys = (*_MEDIA_KEYS, "value", *((kind, "file_url") if needs else ()))
    found = list(cells.references(next((part[key] for key in keys if part.get(key)), None)))
    if len(found) > 1:
        raise _bad("a content part holds more than one image or clip")
    return {"type": "image", "media": found[0] if found else None}


def _cut_at_links(part: dict[str, Any]) -> list[dict[str, Any]]:
    """`<img>a.jpg</img>` is that picture."""
    if part["type"] != "text" or "</" not in part["text"]:
        return [part]
    pieces: list[dict[str, Any]] = []
    text, at = part["text"], 0
    for link in _LINK.finditer(text):
        if (
            cells.is_url(link[2])
            or cells.is_inline_media(link[2])
            or ("." in link[2] and kind_of_name(link[2].strip()))
        ):
            pieces += [{"type": "text", "text": text[at : link.start()]}] if link.start() > at else []
            pieces.append({"type": "image", "media": link[2]})
            at = link.end()
    return pieces + ([{"type": "text", "text": text[at:]}] if text[at:] else [])


def _cut_at_slots(part: dict[str, Any], slot: re.Pattern[str]) -> list[dict[str, Any]]:
    if part["type"] != "text":
        return [part]
    pieces: list[dict[str, Any]] = []
    for at, text in enumerate(slot.split(part["text"])):
        pieces += [{"type": "image"}] if at else []
        pieces += [{"type": "text", "text": text}] if text else []
    return pieces
