"""A task's conversation for one row, and whether the row is asked at all."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from itertools import takewhile, zip_longest
from typing import Any

import pyarrow as pa
from jinja2 import TemplateSyntaxError

from pipeline.config.names import find_column
from pipeline.config.task import TaskConfig
from pipeline.errors import ConfigError, RowError
from pipeline.io.schemas import USER_PREFIX
from pipeline.records import Message
from pipeline.tasks.earlier import EarlierAnswers, NotYetKnown, SkipRow
from pipeline.tasks.labels import labelled_values
from pipeline.tasks.sandbox import BoundedTemplate, OverLimitError

MAX_CHARACTERS = 4_000_000  # in one conversation
TASKS, MEDIA_INFO = "tasks", "media_info"  # variables of ours, unless the input has a column of the name
WHOLE_ROW = "row"  # reaches columns whose names are not identifiers: {{ row["file name"] }}
_SINGLE_BRACES = re.compile(r"(?<!\{)\{ ?(\w[\w -]{0,80})\}(?!\})")


@lru_cache(256)
def _bind(variables: frozenset[str], columns: tuple[str, ...]) -> list[tuple[str, str | None]]:
    """The column behind each variable, if any: `alt_text` also finds `Alt Text`."""
    return [(name, find_column(name, columns)) for name in sorted(variables)]


class Template:
    _error_code = "bad_prompt"
    _is_condition = False

    def __init__(self, setting: str, source: str, marker: str | None) -> None:
        self.setting, self.source = setting, source
        # The job's own marker is told from a row's by a stand-in that no row can guess.
        self._marker, self._stand_in = marker, secrets.token_hex() if marker and marker in source else None
        if marker and self._stand_in:
            source = source.replace(marker, self._stand_in)
        try:
            self._template = BoundedTemplate(source, self._is_condition)
            self.variables = self._template.variables
            self._try_out()
        except OverLimitError as error:
            raise ConfigError(f"{setting} is over a limit: {error}.") from None
        except TemplateSyntaxError as error:
            raise ConfigError(f"{setting} is not a valid Jinja template: {error.message}") from None
        self._constant = None if "{" in source else source
        self.in_single_braces = sorted(set(_SINGLE_BRACES.findall(source)))

    def _try_out(self) -> None:
        """Render a row of nulls, to find what would fail on every row."""
        try:
            self._template.render(dict.fromkeys(self.variables))
        except OverLimitError:
            raise
        except Exception as error:
            if not self.variables:
                raise ConfigError(f"{self.setting} fails on every row: {error}.") from None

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
        values = {
            name: columns[column] if column else _whole_row(columns) if name == WHOLE_ROW else None
            for name, column in _bind(self.variables, tuple(columns))
        }
        try:
            return self._template.render(values)
        except (NotYetKnown, SkipRow, RowError):
            raise
        except Exception as error:
            raise RowError(self._error_code, f"{self.setting} failed on this row: {error}") from None


class Condition(Template):
    """An expression over a row's columns, with or without the double braces of a prompt."""

    _error_code = "bad_condition"
    _is_condition = True

    def __init__(self, setting: str, source: str) -> None:
        bare = re.sub(r"^\s*\{\{(.*)\}\}\s*$", r"\1", source, flags=re.DOTALL)
        super().__init__(setting, f"{{% if {bare} %}}1{{% endif %}}", None)

    def holds(self, columns: Mapping[str, Any]) -> bool:
        """Raises RowError if it cannot be worked out for this row."""
        return bool(self._render(columns))


def _whole_row(columns: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in columns.items() if not isinstance(value, EarlierAnswers)}


class Prompter:
    def __init__(self, name: str, task: TaskConfig, example_kinds: Sequence[Sequence[str]] = ()) -> None:
        self.name = name
        marker = task.hidden_states.marker if task.hidden_states else None
        self._examples: list[Message] = []
        for example, kinds in zip_longest(task.examples or (), example_kinds):
            question = [*({"type": kind} for kind in kinds or ()), _text(example.prompt)]
            self._examples.append({"role": "user", "content": question})
            self._examples.append({"role": "assistant", "content": [_text(example.answer)]})
        self._prompt = None if task.prompt is None else Template(f"tasks.{name}.prompt", task.prompt, marker)
        self._system = None if task.system is None else Template(f"tasks.{name}.system", task.system, marker)
        self._when = None if task.when is None else Condition(f"tasks.{name}.when", task.when)
        self.templates = [template for template in (self._when, self._prompt, self._system) if template]
        self.variables = frozenset(name for template in self.templates for name in template.variables)

    def check_columns(self, columns: Iterable[str], measured: bool = False) -> list[str]:
        """Refuses a template that uses a column which the input lacks. Returns warnings about the others."""
        known = list(columns)
        for template in self.templates:
            for name, column in _bind(template.variables - {WHOLE_ROW, TASKS}, tuple(known)):
                if column or (name == MEDIA_INFO and measured):
                    continue
                if name == MEDIA_INFO:
                    raise ConfigError(f"{template.setting} uses {MEDIA_INFO}: set media.measure to true.")
                nearest = get_close_matches(name, known, 1)
                hint = f"did you mean {nearest[0]!r}?" if nearest else f"its columns are {known}."
                raise ConfigError(f"{template.setting} uses the column {name!r}, which the input lacks; {hint}")
        return [
            f"{template.setting} holds {{{name}}}, which is sent as it is written: "
            f"to fill in the column {column!r}, use double braces."
            for template in self.templates
            for name in template.in_single_braces
            if (column := find_column(name, known))
        ]

    def columns_of(self, rows: pa.Table, earlier: Iterable[EarlierAnswers] = ()) -> Iterator[dict[str, Any]]:
        """For each scanned row, the columns that this task reads. `earlier` has an entry for each row too."""
        names = [name.removeprefix(USER_PREFIX) for name in rows.schema.names if name.startswith(USER_PREFIX)]
        if WHOLE_ROW not in self.variables:
            names = [column for _, column in _bind(self.variables, tuple(names)) if column]
        values = {name: labelled_values(rows.field(USER_PREFIX + name), rows[USER_PREFIX + name]) for name in names}
        unbound = {name for name, column in _bind(self.variables, tuple(names)) if not column}
        if MEDIA_INFO in unbound and MEDIA_INFO in rows.column_names:
            values[MEDIA_INFO] = rows[MEDIA_INFO].to_pylist()
        if TASKS in unbound:
            values[TASKS] = list(earlier)
        for position in range(len(rows)):
            yield {name: column[position] for name, column in values.items()}

    def check_condition(self, columns: Mapping[str, Any]) -> None:
        if self._when and not self._when.holds(columns):
            raise SkipRow

    def conversation(self, columns: Mapping[str, Any], kinds: Iterable[str], own: str | None) -> list[Message]:
        """`kinds` lists the row's media, and `own` is the conversation that the row holds, as JSON.

        Raises SkipRow, NotYetKnown or RowError if there is nothing to ask.
        """
        self.check_condition(columns)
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
        if (length := sum(len(text_of(message)) for message in messages)) > MAX_CHARACTERS:
            raise RowError("prompt_too_long", f"The prompt has {length:,} characters; the limit is {MAX_CHARACTERS:,}.")
        opening = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
        if self._examples and any(part["type"] != "text" for message in opening for part in message["content"]):
            raise RowError("bad_prompt", "Examples cannot follow a system turn that holds media.")
        return [*opening, *self._examples, *messages[len(opening) :]]


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def text_of(message: Message) -> str:
    return "".join([part.get("text", "") for part in message["content"]])
