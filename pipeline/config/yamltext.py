"""Parse YAML. A value stays text until its field's type says what it is, so `no` can be a prompt."""

import re
from typing import Any

import yaml

from pipeline.errors import ConfigError

_MAX_VALUES = 200_000  # aliases can make a small file hold billions
_MAX_CHARACTERS = 16_000_000
_NULLS = ("", "~", "null", "Null", "NULL")


class Written(str):
    """A scalar that a user wrote, which may stand for a number or a boolean."""


class Unquoted(Written):
    """One without quotes, which may also stand for null."""


class FromFlag(Unquoted):
    """The value of a --set, which may also stand for a list or a mapping."""

    path: str


def parse_yaml(text: str, name: str) -> Any:
    values = characters = 0

    def unfold(node: yaml.Node) -> Any:
        nonlocal values, characters
        values += 1
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
        elif isinstance(node, yaml.MappingNode):
            characters += sum(len(key.value) for key, _ in node.value)
        if values > _MAX_VALUES or characters > _MAX_CHARACTERS:
            raise ConfigError(
                f"{name} repeats too much to be a job: with its aliases written out, it may hold "
                f"{_MAX_VALUES:,} values and {_MAX_CHARACTERS:,} characters."
            )
        if isinstance(node, yaml.ScalarNode):
            # Joins the surrogate pairs in which JSON writes emoji.
            value = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            return Written(value) if node.style else Unquoted(value)
        if isinstance(node, yaml.SequenceNode):
            return [unfold(item) for item in node.value]
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, item in node.value:
            place = f"Line {key.start_mark.line + 1} of {name}"
            if not isinstance(key, yaml.ScalarNode):
                raise ConfigError(f"{place} has a value that starts with {{{{: put it in quotes.")
            value = unfold(item)
            bases = value if isinstance(value, list) else [value]
            if key.value == "<<" and all(isinstance(base, dict) for base in bases):
                for base in bases:
                    merged = base | merged
            elif key.value in own:
                raise ConfigError(f"{place} gives the key {key.value!r} a second time: keep one.")
            else:
                own[key.value] = value
        return merged | own

    try:
        documents = [unfold(node) for node in yaml.compose_all(text, yaml.BaseLoader)]
    except yaml.YAMLError as error:
        raise ConfigError(_explain(error, text, name)) from None
    except RecursionError:
        raise ConfigError(f"{name} nests or repeats too much to be a job.") from None
    documents = [document for document in documents if not is_null(document)]
    if len(documents) > 1:
        raise ConfigError(f"{name} holds {len(documents)} YAML documents: keep one job in a file.")
    return documents[0] if documents else None


def _explain(error: yaml.YAMLError, text: str, name: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"{name} holds a control character, so it is not a YAML file; pass data with --input."
    number = error.problem_mark.line
    line = "".join(text.splitlines()[number : number + 1])
    advice = "check the indentation, and put quotes round text that holds ': ' or starts with a symbol"
    if "\t" in line:
        advice = "use spaces in place of tabs"
    elif line.startswith("```"):
        advice = "remove the Markdown fence"
    elif re.search("(?m)(^ *|[:-])\xa0", text):
        advice = "use plain spaces in place of no-break spaces"
    elif "\\" in line:
        advice = "put text with backslashes in single quotes"
    return f"Line {number + 1} of {name} is not valid YAML ({error.problem}): {advice}."


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Unquoted) and value in _NULLS)


def as_structure(value: Any) -> Any:
    """The list or mapping that a --set spells out. Any other value is returned as it is."""
    if isinstance(value, FromFlag) and value.lstrip().startswith(("[", "{")):
        return parse_yaml(str(value), f"--set {value.path}")
    return value
