"""A task's conversation for one row."""

import json
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from itertools import takewhile, zip_longest
from typing import Any

import pyarrow as pa
from jinja2 import ChainableUndefined, StrictUndefined, TemplateSyntaxError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipeline.errors import ConfigError, RowError
from pipeline.records import Message
from pipeline.schemas import USER_PREFIX
from pipeline.sources import find_column
from pipeline.tasks.config import TaskConfig

_JINJA = ImmutableSandboxedEnvironment(
    undefined=StrictUndefined,
    keep_trailing_newline=True,
    finalize=lambda value: "" if value is None else value,
)
_WHOLE_ROW = "row"  # reaches columns whose names are not identifiers: {{ row["file name"] }}


@lru_cache(256)
def _bind(variables: frozenset[str], columns: tuple[str, ...]) -> list[tuple[str, str | None]]:
    """The column behind each variable, if any: `alt_text` also finds `Alt Text`."""
    return [(name, find_column(name, columns)) for name in sorted(variables)]


class _Template:
    def __init__(self, setting: str, source: str, marker: str | None) -> None:
        self.setting = setting
        # The job's own marker is told from a row's by a stand-in that no row can guess.
        self._marker, self._stand_in = marker, secrets.token_hex() if marker and marker in source else None
        if marker and self._stand_in:
            source = source.replace(marker, self._stand_in)
        try:
            self.variables = frozenset(meta.find_undeclared_variables(_JINJA.parse(source)))
            self._template = _JINJA.from_string(source)
        except TemplateSyntaxError as error:
            raise ConfigError(f"{setting} is not a valid Jinja template: {error.message}") from None
        self._constant = None if "{" in source else source

    def part(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        text = self._render(columns)
        if not (self._marker and self._stand_in):
            return _text(text)
        text, *rest = text.split(self._stand_in)
        spans = []
        for piece in rest:
            spans.append([len(text), len(text) + len(self._marker)])
            text += self._marker + piece
        return _text(text) | {"markers": spans}

    def _render(self, columns: Mapping[str, Any]) -> str:
        if self._constant is not None:
            return self._constant
        # A null prints as nothing and passes through `default` and `if`.
        values: dict[str, Any] = {_WHOLE_ROW: columns}
        for name, column in _bind(self.variables, tuple(columns)):
            if column or name != _WHOLE_ROW:
                value = columns[column] if column else None
                values[name] = ChainableUndefined() if value is None else value
        try:
            return self._template.render(values)
        except Exception as error:
            raise RowError("bad_prompt", f"{self.setting} failed on this row: {error}") from None


class Prompter:
    def __init__(self, name: str, task: TaskConfig, example_kinds: Sequence[Sequence[str]] = ()) -> None:
        self.name = name
        marker = task.hidden_states.marker if task.hidden_states else None
        self._examples: list[Message] = []
        for example, kinds in zip_longest(task.examples or (), example_kinds):
            question = [*({"type": kind} for kind in kinds or ()), _text(example.prompt)]
            self._examples.append({"role": "user", "content": question})
            self._examples.append({"role": "assistant", "content": [_text(example.answer)]})
        self._prompt = None if task.prompt is None else _Template(f"tasks.{name}.prompt", task.prompt, marker)
        self._system = None if task.system is None else _Template(f"tasks.{name}.system", task.system, marker)
        self._templates = [template for template in (self._prompt, self._system) if template]

    def check_columns(self, columns: Iterable[str]) -> None:
        known = list(columns)
        for template in self._templates:
            for name, column in _bind(template.variables - {_WHOLE_ROW}, tuple(known)):
                if column:
                    continue
                nearest = get_close_matches(name, known, 1)
                hint = f"did you mean {nearest[0]!r}?" if nearest else f"its columns are {known}."
                raise ConfigError(f"{template.setting} uses the column {name!r}, which the input lacks; {hint}")

    def columns_of(self, rows: pa.Table) -> Iterator[dict[str, Any]]:
        """For each scanned row, the user's columns that this task reads."""
        variables = frozenset(name for template in self._templates for name in template.variables)
        names = [name.removeprefix(USER_PREFIX) for name in rows.schema.names if name.startswith(USER_PREFIX)]
        if _WHOLE_ROW not in variables:
            names = [column for _, column in _bind(variables, tuple(names)) if column]
        values = {name: rows[USER_PREFIX + name].to_pylist() for name in names}
        for position in range(len(rows)):
            yield {name: column[position] for name, column in values.items()}

    def conversation(self, columns: Mapping[str, Any], kinds: Iterable[str], own: str | None) -> list[Message]:
        """`kinds` lists the row's media, and `own` is the conversation that the row holds, as JSON."""
        if self._prompt:
            content = [*({"type": kind} for kind in kinds), self._prompt.part(columns)]
            messages: list[Message] = [{"role": "user", "content": content}]
        elif own:
            messages = json.loads(own)
        else:
            raise RowError("no_prompt", f"The row holds no prompt, and task {self.name!r} gives none.")
        if self._system:
            messages = [message for message in messages if message["role"] != "system"]
            messages.insert(0, {"role": "system", "content": [self._system.part(columns)]})
        opening = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
        if self._examples and any(part["type"] != "text" for message in opening for part in message["content"]):
            raise RowError("bad_prompt", "Examples cannot follow a system turn that holds media.")
        return [*opening, *self._examples, *messages[len(opening) :]]


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def last_question(messages: list[Message]) -> str:
    return "".join(part.get("text", "") for part in messages[-1]["content"])
