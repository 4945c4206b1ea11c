"""Conversations to token ids. Whatever a user's text spells, it stays text."""

from __future__ import annotations

import contextlib
import json
from abc import ABC, abstractmethod
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import pairwise, product
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, meta
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipeline.errors import ConfigError, RowError
from pipeline.models.tokenizer import Tokenizer, marker_pattern

if TYPE_CHECKING:
    from collections.abc import Sequence

    from jinja2.nodes import Node
    from jinja2.parser import Parser

    from pipeline.models.checkpoint import Checkpoint
    from pipeline.records import Message

# Today's date in a prompt would change every request key overnight.
_TEMPLATE_DATE = datetime(2025, 1, 1)
_SURROGATES = 0xD800
_CACHED_CHARACTERS = 32_768
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_SAMPLE_TEXTS = ("Alpha?", "Beta?")


def turn(role: str, text: str) -> Message:
    return {"role": role, "content": [{"type": "text", "text": text}]}


def pieces(part: dict[str, Any]) -> list[str]:
    """A text part, cut so that every second piece is a marker that the job itself spelled."""
    cuts = [0, *(edge for span in part.get("markers", ()) for edge in span), len(part["text"])]
    return [part["text"][start:end] for start, end in pairwise(cuts)]


class Chat(ABC):
    @property
    def overlap(self) -> int:
        """How many of `encode`'s last tokens merge with what follows. `encode_answer` spells them again."""
        return 0

    @property
    def tells_roles_apart(self) -> bool:
        """Whether some role's turns cannot be given in the form that a user's are."""
        return False

    @abstractmethod
    def thinking_variables(self, thinking: bool) -> dict[str, Any]:
        """The chat's variables that turn thinking on or off. Empty if it has no such switch."""

    @abstractmethod
    def encode(self, messages: Sequence[Message]) -> list[int]:
        """Token ids up to the start of the answer, with the model's own placeholder for each media part."""

    @abstractmethod
    def encode_answer(self, text: str) -> list[int]:
        """The tokens that follow `encode`'s when the answer starts with `text`."""

    @abstractmethod
    def end_of_answer(self) -> int | None:
        """The token that follows an answer's text."""


class TemplateChat(Chat):
    """Renders the checkpoint's Jinja template.

    While it renders, each character of the user's that could begin a marker is swapped for a lone
    surrogate, which valid text never holds. So the only markers in the result are the template's.
    """

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, variables: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._template, self._variables = _compile(checkpoint, variables)
        self._markers = marker_pattern(tokenizer.markers)
        initials = sorted({marker[0] for marker in tokenizer.markers})
        self._swaps = [(initial, chr(_SURROGATES + place)) for place, initial in enumerate(initials)]
        self._cached_run = lru_cache(maxsize=512)(self._encode_run)
        # A text model's template prints or refuses a list of parts, and others do so in some roles' turns.
        self._takes_parts = False
        self._takes_parts = bool(self._shows("user", 1, as_parts=True))
        self._as_strings: set[tuple[str, bool]] = set()  # a role, and whether its turn has several parts
        self._left_out: set[str] = set()
        for role, count in product(("system", "assistant"), (1, 2)):
            if self._takes_parts and self._shows(role, count, as_parts=True):
                continue
            if shown := self._shows(role, count, as_parts=False):
                self._as_strings.add((role, count > 1))
            elif shown is False and count == 1:
                self._left_out.add(role)

    def _shows(self, role: str, count: int, as_parts: bool) -> bool | None:
        """Whether a turn of so many texts reaches the prompt as it is. None if the template refuses it."""
        texts = _SAMPLE_TEXTS[:count]
        content = [{"type": "text", "text": text} for text in texts] if as_parts else "".join(texts)
        tried: Message = {"role": role, "content": content}
        asked: Message = turn("user", "Which?") if self._takes_parts else {"role": "user", "content": "Which?"}
        conversation = {"user": [tried], "system": [tried, asked], "assistant": [asked, tried, asked]}[role]
        with contextlib.suppress(RowError):
            sample = self._fill(conversation, prompt=True)
            return all(text in sample and repr(text) not in sample for text in texts)
        return None

    @property
    def tells_roles_apart(self) -> bool:
        return bool(self._left_out or (self._takes_parts and self._as_strings))

    def thinking_variables(self, thinking: bool) -> dict[str, Any]:
        return {name: thinking for name in _THINKING_SWITCHES if name in self._variables}

    def encode(self, messages: Sequence[Message]) -> list[int]:
        if self._left_out and (roles := self._left_out.intersection(message["role"] for message in messages)):
            raise RowError("bad_prompt", f"The model's chat template leaves {min(roles)} turns out of the prompt.")
        ids = self._tokenize(self._render(messages, prompt=True))
        opening = list(self._tokenizer.opening)
        return ids if ids[: len(opening)] == opening else opening + ids

    def encode_answer(self, text: str) -> list[int]:
        prompt, lead, _ = self._around_answer
        answer = lead + self._hide(text)
        before, whole = self._tokenize(prompt), self._tokenize(prompt + answer)
        before = before[: len(before) - self.overlap]
        return whole[len(before) :] if whole[: len(before)] == before else self._tokenize(answer)

    @cached_property
    def overlap(self) -> int:
        """Qwen opens a thought with a newline and closes it with another, and the two are one token."""
        prompt, lead, _ = self._around_answer
        if not self._markers.search(lead):
            return 0
        before, whole = self._tokenize(prompt), self._tokenize(prompt + lead)
        return next(
            count for count in range(len(before) + 1) if before[: -count or None] == whole[: len(before) - count]
        )

    def end_of_answer(self) -> int | None:
        match = self._markers.match(self._around_answer[2])
        return self._tokenizer.markers[match[0]] if match else None

    @cached_property
    def _around_answer(self) -> tuple[str, str, str]:
        """The generation prompt, what the template writes between it and an answer, and what comes after."""
        question, answer = turn("user", "Which?"), "ANSWER"
        prompt = self._render([question], prompt=True)
        before, _, after = self._render([question, turn("assistant", answer)], prompt=False).rpartition(answer)
        return prompt, before[len(prompt) :] if before.startswith(prompt) else "", after

    def _render(self, messages: Sequence[Message], prompt: bool) -> str:
        return self._fill([self._hide_message(message) for message in messages], prompt)

    def _hide_message(self, message: Message) -> Message:
        parts = [
            {"type": "text", "text": self._hide_part(part)} if part["type"] == "text" else part
            for part in message["content"]
        ]
        role = message["role"]
        as_parts = self._takes_parts and (role, len(parts) > 1) not in self._as_strings
        content = parts if as_parts else "".join(part.get("text", "") for part in parts)
        return {"role": self._hide(role), "content": content}

    def _hide_part(self, part: dict[str, Any]) -> str:
        return "".join(piece if at % 2 else self._hide(piece) for at, piece in enumerate(pieces(part)))

    def _fill(self, messages: list[Message], prompt: bool) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=prompt)
        except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise RowError("bad_prompt", f"The model's chat template refused the conversation: {error}") from error

    def _hide(self, text: str) -> str:
        for initial, stand_in in self._swaps:
            text = text.replace(initial, stand_in)
        return text

    def _tokenize(self, rendered: str) -> list[int]:
        pieces = ["", *self._markers.split(rendered), ""]
        ids: list[int] = []
        for place in range(1, len(pieces), 2):
            before, text, after = pieces[place - 1 : place + 2]
            if text:
                encode = self._cached_run if len(text) < _CACHED_CHARACTERS else self._encode_run
                ids += encode(before, text, after)
            if after:
                ids.append(self._tokenizer.markers[after])
        return ids

    def _encode_run(self, before: str, text: str, after: str) -> list[int]:
        """The text between two markers. Some tokenizers treat its ends by what stands beside them."""
        for initial, stand_in in self._swaps:
            text = text.replace(stand_in, initial)
        edges = [self._tokenizer.markers[marker] for marker in (before, after) if marker]
        whole = before + text + after
        if len(self._markers.findall(whole)) == len(edges):
            ids = self._tokenizer.encode(whole)
            start, end = bool(before), len(ids) - bool(after)
            if ids[:start] + ids[end:] == edges:
                return ids[start:end]
        return self._tokenizer.encode_plain(text)


class _Generation(Extension):
    """Templates mark answers with this tag for training. It renders as its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _source(checkpoint: Checkpoint) -> str:
    if path := checkpoint.file("chat_template.jinja"):
        return path.read_text(encoding="utf-8")
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        source = checkpoint.read_json(name).get("chat_template")
        if isinstance(source, list):
            source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
        if source:
            return source
    raise ConfigError(f"model.name {checkpoint.name!r} has no chat template: use an instruction-tuned model.")


def named_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like."""
    settings = checkpoint.read_json("special_tokens_map.json") | checkpoint.read_json("tokenizer_config.json")
    return {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }


def _compile(checkpoint: Checkpoint, variables: dict[str, Any]) -> tuple[Template, set[str]]:
    """The template, and the variables that it reads."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals.update(raise_exception=_refuse, strftime_now=_TEMPLATE_DATE.strftime)
    try:
        tree = environment.parse(_source(checkpoint))
        known = meta.find_undeclared_variables(tree) - {"messages", "add_generation_prompt"}
        if unread := sorted(set(variables) - known):
            raise ConfigError(
                f"model.chat_template_kwargs sets {unread[0]!r}, but the chat template of {checkpoint.name} "
                f"reads only: {', '.join(sorted(known)) or 'the messages'}."
            )
        given = {"tools": None, "documents": None} | named_tokens(checkpoint) | variables
        # Flattened into one dict: Jinja's default chain of mappings is copied slowly on every render.
        template = environment.from_string(tree)
        template.globals = {**environment.globals, **given}
        return template, known
    except (TemplateError, RecursionError) as error:
        raise ConfigError(f"The chat template of {checkpoint.name} is not valid Jinja: {error}") from error
