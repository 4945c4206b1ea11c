"""Inkling's conversation format, which vLLM renders in code: each part is a message of its own."""

from collections.abc import Sequence
from typing import Any

from pipeline.errors import ConfigError, RowError
from pipeline.models.chat import Chat, pieces
from pipeline.models.tokenizer import Tokenizer
from pipeline.records import Message

MEDIA_MARKERS = {"image": "<|content_image|>", "audio": "<|content_audio_input|>"}
_SPEAKERS = {"system": "system", "developer": "system", "user": "user", "assistant": "model"}
_EFFORTS = {"none": 0, "minimal": 0.1, "low": 0.2, "medium": 0.7, "high": 0.9, "xhigh": 0.99, "max": 0.99}


class InklingChat(Chat):
    def __init__(self, tokenizer: Tokenizer, variables: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._marker = marker = tokenizer.marker
        self._speakers = {role: marker(f"<|message_{name}|>") for role, name in _SPEAKERS.items()}
        self._text = marker("<|content_text|>")
        self._end = marker("<|end_message|>")
        self._end_of_turn = marker("<|content_model_end_sampling|>")
        self._level = _effort(variables)
        effort = f"Thinking effort level: {self._level}"
        self._effort = [self._speakers["system"], *self.encode_answer(effort), self._end]

    def thinking_variables(self, thinking: bool) -> dict[str, Any]:
        return {"reasoning_effort": (self._level or "high") if thinking else "none"}

    def encode(self, messages: Sequence[Message]) -> list[int]:
        ids: list[int] = []
        effort = self._effort  # goes once, after the opening system messages
        for message in messages:
            role = message["role"]
            if role not in self._speakers:
                raise RowError("bad_prompt", f"Inkling takes the roles {', '.join(_SPEAKERS)}, not {role!r}.")
            if _SPEAKERS[role] != "system":
                ids += effort
                effort = []
            for part in message["content"]:
                ids += [self._speakers[role], *self._encode_part(part), self._end]
            if role == "assistant":
                ids.append(self._end_of_turn)
        return [*ids, *effort, self._speakers["assistant"]]

    def _encode_part(self, part: dict[str, Any]) -> list[int]:
        if part["type"] == "text":
            encoders = (self._tokenizer.encode_plain, self._tokenizer.encode)
            return [self._text, *(token for at, piece in enumerate(pieces(part)) for token in encoders[at % 2](piece))]
        opening = self._marker(MEDIA_MARKERS[part["type"]])
        return [opening, self._marker("<|audio_end|>")] if part["type"] == "audio" else [opening]

    def encode_answer(self, text: str) -> list[int]:
        return [self._text, *self._tokenizer.encode_plain(text)]

    def end_of_answer(self) -> int:
        return self._end


def _effort(variables: dict[str, Any]) -> float:
    if unread := sorted(set(variables) - {"reasoning_effort"}):
        raise ConfigError(f"model.chat_template_kwargs sets {unread[0]!r}, but Inkling reads only reasoning_effort.")
    effort = variables.get("reasoning_effort", "high")
    effort = _EFFORTS.get(effort) if isinstance(effort, str) else effort
    if isinstance(effort, bool) or not isinstance(effort, int | float) or not 0 <= effort <= 0.99:
        raise ConfigError(
            f"model.chat_template_kwargs.reasoning_effort must be from 0 to 0.99, or one of {', '.join(_EFFORTS)}."
        )
    return round(abs(float(effort)), 2)
