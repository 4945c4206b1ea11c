"""The body of a batch request to OpenAI, Anthropic or Gemini. Each field is honoured, harmless or an error."""

import math
from typing import Any

from pipeline.config.names import plain_name
from pipeline.errors import RowError
from pipeline.sources.roles import may_be_request

# Fields go by their plain names, as Gemini takes both `top_p` and `topP`.
_TURNS = ("messages", "input", "contents")
_SYSTEM = ("instructions", "system", "systeminstruction")
_STOPS = ("stop", "stopsequences")
_NUMBERS = {
    **dict.fromkeys(("maxtokens", "maxcompletiontokens", "maxoutputtokens"), ("max_tokens", int, 1, 2**31)),
    "temperature": ("temperature", float, 0, 100),
    "topp": ("top_p", float, math.ulp(0), 1),
    "topk": ("top_k", int, -1, 2**31),
    "seed": ("seed", int, -(2**63), 2**63 - 1),
}
# These concern billing, storage or delivery, or name what the job chooses.
_HARMLESS = (
    *("model", "user", "metadata", "labels", "store", "stream", "streamoptions", "background", "servicetier"),
    *("promptcachekey", "promptcacheretention", "cachecontrol", "safetyidentifier", "safetysettings"),
    *("anthropicversion", "paralleltoolcalls", "prediction"),
)
# The values at which a field changes nothing. Null, false, zero and empty values never do.
_NEUTRAL: dict[str, list[Any]] = {
    **{name: [1] for name in ("n", "candidatecount", "repetitionpenalty")},
    **{name: [] for name in ("tools", "logitbias", "frequencypenalty", "presencepenalty")},
    "responseformat": [{"type": "text"}],
    "text": [{"format": {"type": "text"}}],
    "responsemimetype": ["text/plain"],
    "modalities": [["text"]],
    "toolchoice": ["none", "auto"],
    "thinking": [{"type": "disabled"}],
    "truncation": ["disabled"],
}
_ENDPOINTS = ("/chat/completions", "/responses", "/messages", ":generateContent")


def read_body(body: dict[str, Any], column: str, url: Any) -> tuple[Any, dict[str, Any]] | None:
    """The turns and the sampling settings, or None if the object holds no request."""
    is_batch = plain_name(column) == "body" or may_be_request(column)
    if is_batch and isinstance(url, str) and url.startswith("/") and not url.rstrip("/").endswith(_ENDPOINTS):
        raise RowError("unsupported_setting", f"the request's url is {url[:60]}, and only chat requests are answered")
    fields = _flatten(body)
    turns = next((value for wanted in _TURNS for name, value in fields if plain_name(name) == wanted), None)
    if turns is None:
        return None
    turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
    sampling: dict[str, Any] = {}
    for name, value in fields:
        plain = plain_name(name)
        if plain in _NUMBERS:
            target, kind, low, high = _NUMBERS[plain]
            if type(value) not in (int, float) or not low <= value <= high or kind(value) != value:
                raise RowError("bad_conversation", f"the request's {name} cannot be {str(value)[:40]}")
            if target not in sampling or plain != "maxtokens":  # its newer names win
                sampling[target] = 0 if (target, value) == ("top_k", -1) else kind(value)
        elif not value or plain in _TURNS or plain in _HARMLESS or value in _NEUTRAL.get(plain, ()):
            continue
        elif plain in _STOPS:
            sampling["stop"] = value if isinstance(value, list) else [value]
            if not all(isinstance(text, str) and text for text in sampling["stop"]):
                raise RowError("bad_conversation", f"the request's {name} must be text, or a list of texts")
        elif plain in _SYSTEM and isinstance(turns, list):
            content = value["parts"] if isinstance(value, dict) and "parts" in value else value
            turns = [{"role": "system", "content": content}, *turns]
        elif is_batch or plain in _NEUTRAL:  # a saved conversation may have a title or an id
            raise RowError("unsupported_setting", f"the request sets {_describe(name, value)}, which is not supported")
    if may_be_request(column) and turns and isinstance(turns[-1], dict) and turns[-1].get("role") == "assistant":
        raise RowError("unsupported_setting", "the request ends with the start of an answer, which is not supported")
    return turns, sampling


def _flatten(body: dict[str, Any]) -> list[tuple[str, Any]]:
    """The fields that are set, with those of Gemini's `generation_config` among them."""
    fields = []
    for name, value in body.items():
        if plain_name(name) == "generationconfig" and isinstance(value, dict):
            fields += _flatten(value)
        elif value is not None:
            fields.append((name, value))
    return fields


def _describe(name: str, value: Any) -> str:
    return f"text.{next(iter(value))}"[:60] if name == "text" and isinstance(value, dict) else name[:60]
