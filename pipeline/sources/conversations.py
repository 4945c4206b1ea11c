"""OpenAI chat messages and batch requests, LLaVA conversations and plain prompts, as one kind of message."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.errors import RowError
from pipeline.records import Message
from pipeline.sources import cells
from pipeline.sources.jsonl import parse_json
from pipeline.sources.roles import Group, is_prompt

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "developer": "system"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = ("image_url", "input_image", "image", "input_audio", "audio_url", "audio")
_MEDIA_KEYS = (*_MEDIA_PARTS, "url", "path", "base64", "source")
_SLOT = re.compile(r"\n?<(?:image|audio)>\n?")
_SETTINGS = {
    "max_tokens": ("max_tokens", int, 1, 2**31),
    "max_completion_tokens": ("max_tokens", int, 1, 2**31),
    "max_output_tokens": ("max_tokens", int, 1, 2**31),
    "temperature": ("temperature", float, 0, 100),
    "top_p": ("top_p", float, math.ulp(0), 1),
    "top_k": ("top_k", int, -1, 2**31),
    "seed": ("seed", int, -(2**63), 2**63 - 1),
}
# Settings that would change the answer, and the value at which they do not.
_UNSUPPORTED = {
    "n": 1,
    "tools": None,
    "response_format": {"type": "text"},
    "logit_bias": None,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
}


@dataclass
class Request:
    """What one row asks. Each media part of `messages` stands for the next of `media`."""

    media: list[Any]
    messages: list[Message] | None = None
    sampling: dict[str, Any] = field(default_factory=dict)

    def messages_json(self, kinds: list[str]) -> str | None:
        if self.messages is None:
            return None
        parts = (part for turn in self.messages for part in turn["content"] if part["type"] != "text")
        for part, kind in zip(parts, kinds, strict=True):
            part["type"] = kind
        return json.dumps(self.messages, ensure_ascii=False)


def read_request(row: Mapping[str, Any], texts: Group, media: list[Any], max_depth: int) -> Request:
    """`media` is what the row's columns hold. A conversation places it, and may bring its own."""
    for name in texts:
        value = row[name]
        if isinstance(value, str) and not is_prompt(name) and _holds_json(value):
            value = parse_json(value, max_depth)
        if isinstance(value, dict) and (turns := value.get("messages", value.get("input"))) is not None:
            turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
            if isinstance(turns, list) and value.get("instructions"):
                turns = [{"role": "system", "content": value["instructions"]}, *turns]
            request = _read_turns(turns, media)
            request.sampling = _read_settings(value)
            return request
        if isinstance(value, list) and any(isinstance(turn, dict) for turn in value):
            return _read_turns(value, media)
        if is_prompt(name) and type(value) in (str, int, float) and value == value and str(value).strip():
            content = [*({"type": "image"} for _ in media), {"type": "text", "text": str(value)}]
            return Request(media, [{"role": "user", "content": content}])
    return Request(media)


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
    return {key: (cells.strip if key in _MEDIA_KEYS else _strip)(item, keep_media) for key, item in value.items()}


def _holds_json(text: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def _bad(message: str) -> RowError:
    return RowError("bad_conversation", message)


def _read_turns(turns: Any, media: list[Any]) -> Request:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise _bad("a conversation must be a list of turns, each with a role and content")
    messages = [_read_turn(turn) for turn in turns]
    asked = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if not asked:
        raise _bad("the conversation has no user turn")

    # <image> is a slot in LLaVA's layout, and where chat messages mark each of the row's images with it.
    parts = [part for message in messages for part in message["content"]]
    marks = sum(len(_SLOT.findall(part["text"])) for part in parts if part["type"] == "text")
    has_parts = any(part["type"] != "text" for part in parts)
    if any(turn.get("from") for turn in turns) or (marks == len(media) and not has_parts):
        for message in messages:
            if message["role"] == "user" or marks == len(media):
                message["content"] = [piece for part in message["content"] for piece in _cut_at_slots(part)]

    parts = [part for message in messages for part in message["content"] if part["type"] != "text"]
    slots = [part for part in parts if part.get("media") is None]
    if not parts:
        slots = [{"type": "image"} for _ in media]
        messages[asked[0]]["content"][:0] = slots
    if slots and len(slots) != len(media):
        raise _bad(f"the conversation has {len(slots)} media slot(s), but the row has {len(media)} file(s)")
    for slot, item in zip(slots, media, strict=False):
        slot["media"] = item

    messages = messages[: asked[-1] + 1]
    used = [part.pop("media") for turn in messages for part in turn["content"] if part["type"] != "text"]
    return Request(used, messages)


def _read_turn(turn: dict[str, Any]) -> Message:
    role = str(turn.get("role") or turn.get("from")).strip().lower()
    role = _ROLES.get(role, role)
    if role not in ("system", "user", "assistant"):
        raise _bad(f"a turn's role is {role[:40]!r}, not system, user or assistant")
    content = turn["content"] if turn.get("content") is not None else turn.get("value")
    if content is None and role == "user":
        raise _bad("a user turn has no content")
    parts = content if isinstance(content, list) else [] if content is None else [content]
    return {"role": role, "content": [_read_part(part) for part in parts]}


def _read_part(part: Any) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        raise _bad(f"a turn's content is {str(part)[:40]}, not text or a list of parts")
    kind = part.get("type") or next((key for key in ("text", *_MEDIA_PARTS) if part.get(key)), None)
    if kind in _TEXT_PARTS and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind not in _MEDIA_PARTS:
        raise _bad(f"a content part of type {str(kind)[:40]!r} holds no text, image or audio")
    found = list(cells.references(next((part[key] for key in _MEDIA_KEYS if part.get(key)), None)))
    if len(found) > 1:
        raise _bad("a content part holds more than one image or clip")
    return {"type": "image", "media": found[0] if found else None}


def _cut_at_slots(part: dict[str, Any]) -> list[dict[str, Any]]:
    if part["type"] != "text":
        return [part]
    pieces: list[dict[str, Any]] = []
    for at, text in enumerate(_SLOT.split(part["text"])):
        pieces += [{"type": "image"}] if at else []
        pieces += [{"type": "text", "text": text}] if text else []
    return pieces


def _read_settings(body: dict[str, Any]) -> dict[str, Any]:
    for name, neutral in _UNSUPPORTED.items():
        if body.get(name) and body[name] != neutral:
            raise RowError("unsupported_setting", f"the request sets {name}, which is not supported")
    sampling: dict[str, Any] = {}
    for name, (target, kind, low, high) in _SETTINGS.items():
        if (value := body.get(name)) is not None:
            if type(value) not in (int, float) or not low <= value <= high or kind(value) != value:
                raise _bad(f"the request's {name} cannot be {str(value)[:40]}")
            sampling[target] = 0 if (name, value) == ("top_k", -1) else kind(value)
    if stop := body.get("stop"):
        sampling["stop"] = stop if isinstance(stop, list) else [stop]
        if not all(isinstance(text, str) and text for text in sampling["stop"]):
            raise _bad("the request's stop must be text, or a list of texts")
    return sampling
