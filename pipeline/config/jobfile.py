"""Read a job from YAML, JSON or a mapping, with overrides, into the records of job.py.

A value in a file stays text until its field's type says what it is, so `no` and `12` can be prompts.
"""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import json
import math
import os
import re
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

import yaml

from pipeline.config.job import Job
from pipeline.errors import ConfigError
from pipeline.io import storage
from pipeline.io.text import encoding_of

_MAX_BYTES = 4 << 20
_MAX_VALUES = 200_000  # aliases can make a small file hold billions
_MAX_CHARACTERS = 16_000_000
_TELLING_LETTERS = 9  # a shorter key, such as `format` or `name`, could mean something else in each section
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


class _Written(str):
    """A scalar from a file, in quotes."""


class _Plain(_Written):
    """A scalar from a file, without quotes."""


class _Typed(_Plain):
    """The value of a --set, which may yet be a list or a mapping."""


class _Mismatch(Exception):
    pass


def load_job(
    source: str | os.PathLike[str] | Mapping[str, Any] | None,
    overrides: Mapping[str, object] = types.MappingProxyType({}),
) -> Job:
    """Overrides are keyed by dotted path, and later ones win."""
    tree = source if source is None or isinstance(source, Mapping) else read_job_file(os.fspath(source))
    try:
        for path, value in overrides.items():
            tree = _override(tree, path.split("."), value, "")
        return _convert(tree, Job, "")
    except RecursionError:
        raise ConfigError("The job's settings are nested too deeply.") from None


def parse_setting(setting: str) -> tuple[str, object]:
    path, equals, value = setting.partition("=")
    if not equals or not all(path.strip().split(".")):
        raise ConfigError(f"--set takes key.path=value, not {storage.redact(setting)!r}.")
    return path.strip(), _Typed(value)


def read_job_file(uri: str) -> Any:
    """A mapping that `load_job` takes, whose values are not yet typed."""
    name = storage.redact(uri)
    try:
        with storage.open_file(uri) as file:
            data = file.read(_MAX_BYTES + 1)
    except FileNotFoundError:
        raise ConfigError(f"The job file {name} does not exist.") from None
    except OSError as error:
        raise ConfigError(f"The job file {name} cannot be read: {error.strerror or error}.") from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{name} is too large for a job file: pass data with --input.")
    try:
        text = data.decode(encoding_of(data)).rstrip("\0\x1a")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"Line {line} of {name} is not UTF-8 text: save the file as UTF-8.") from None
    with contextlib.suppress(ValueError, RecursionError):  # YAML refuses the tabs that JSON allows
        json.loads(text)
        text = text.replace("\t", " ")
    tree = _parse(text, name)
    if not isinstance(tree, dict) and not _is_null(tree):
        raise ConfigError(f"{name} must hold sections such as input: and model:; pass data with --input.")
    return tree if isinstance(tree, dict) else {}


def _parse(text: str, name: str) -> Any:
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
            return _Written(value) if node.style else _Plain(value)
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
    documents = [document for document in documents if not _is_null(document)]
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


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, _Plain) and value in _NULLS)


def _structure(value: Any, path: str) -> Any:
    is_structure = isinstance(value, _Typed) and value.lstrip().startswith(("[", "{"))
    return _parse(str(value), f"--set {path}") if is_structure else value


def _override(tree: Any, keys: list[str], value: object, path: str) -> Any:
    if not keys:
        return value
    tree = {} if _is_null(tree) else _structure(tree, path)
    if dataclasses.is_dataclass(tree):
        tree = vars(tree)
    if not isinstance(tree, Mapping):
        raise ConfigError(f"{_child(path, keys[0])} cannot be set, because {path} is not a mapping.")
    return {**tree, keys[0]: _override(tree.get(keys[0]), keys[1:], value, _child(path, keys[0]))}


def _child(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _convert(value: Any, hint: Any, path: str) -> Any:
    try:
        return _fit(value, hint, path)
    except _Mismatch:
        shown = "empty" if _is_null(value) else storage.redact(repr(value))[:60]
        shown = "a mapping" if isinstance(value, Mapping) else shown
        advice = ": use plain spaces in place of no-break spaces" if "\\xa0" in shown else ""
        raise ConfigError(f"{path or 'A job'} must be {_describe(hint)}, not {shown}{advice}.") from None


def _fit(value: Any, hint: Any, path: str) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any or hint is object:
        return _guess(_structure(value, path))
    if origin in (typing.Union, types.UnionType):
        if type(None) in arguments and _is_null(value):
            return None
        for option in arguments:
            with contextlib.suppress(_Mismatch):
                return _fit(value, option, path)
    elif origin is Literal:
        for option in arguments:
            with contextlib.suppress(_Mismatch):
                if _scalar(value, type(option)) == option:
                    return option
    elif origin in (tuple, list):
        return origin(_items(_structure(value, path), origin, arguments, path))
    elif origin in (dict, Mapping):
        return {
            str(key): _convert(item, arguments[1], _child(path, key)) for key, item in _mapping(value, path).items()
        }
    elif isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return value if isinstance(value, hint) else _record(_mapping(value, path), hint, path)
    else:
        return _scalar(value, hint)
    raise _Mismatch


def _mapping(value: Any, path: str) -> Mapping[Any, Any]:
    value = {} if _is_null(value) else _structure(value, path)
    if isinstance(value, type) and hasattr(value, "model_json_schema"):  # a Pydantic class
        value = value.model_json_schema()
    if not isinstance(value, Mapping):
        raise _Mismatch
    return value


def _items(value: Any, origin: type, arguments: tuple[Any, ...], path: str) -> list[Any]:
    if origin is list or arguments[-1] is ...:
        if not isinstance(value, list | tuple):
            value = [] if _is_null(value) else [_fit(value, arguments[0], path)]
        arguments = arguments[:1] * len(value)
    if not isinstance(value, list | tuple) or len(value) != len(arguments):
        raise _Mismatch
    return [_convert(item, arguments[at], f"{path}[{at}]") for at, item in enumerate(value)]


def _record(values: Mapping[Any, Any], kind: type, path: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(kind) if field.init}
    hints = typing.get_type_hints(kind)
    for key in values:
        if key not in fields:
            raise ConfigError(f"Unknown key {_child(path, key)!r}: {_suggest(str(key), kind, path)}")
    built = {key: _convert(value, hints[key], _child(path, key)) for key, value in values.items()}
    for name, field in fields.items():
        required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        if required and (name not in values or _is_null(values[name]) or values[name] == ""):
            flag = f", or pass --{path or name}" if (path or name) in ("input", "output", "model") else ""
            raise ConfigError(f"{_child(path, name)} is missing: set it in the job file{flag}.")
    return kind(**built)


def _suggest(key: str, kind: type, path: str) -> str:
    names = [field.name for field in dataclasses.fields(kind)]
    least = 2 / 3 if len(key) == 3 else 3 / 4  # one wrong letter, or one in four
    if near := difflib.get_close_matches(key.lower(), names, 1, least):
        return f"did you mean {_child(path, near[0])!r}?"
    sections = typing.get_type_hints(Job) if not path or len(key) >= _TELLING_LETTERS else {}
    for section, hint in sections.items():
        for option in (hint, *typing.get_args(hint)):
            if key in getattr(option, "__dataclass_fields__", ()):
                middle = ".NAME" if typing.get_origin(hint) is dict else ""
                return f"did you mean '{section}{middle}.{key}'?"
    return f"the keys here are {', '.join(names)}."


def _scalar(value: Any, kind: Any) -> Any:
    if kind is str and isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, _Written):
        value = _BOOLEANS.get(value.strip().lower()) if kind is bool else _number(value.strip())
    if kind is bool and isinstance(value, bool):
        return value
    is_number = type(value) is int or (isinstance(value, float) and math.isfinite(value))
    if kind in (int, float) and is_number and abs(value) < 2**64 and (kind is float or value == int(value)):
        return kind(value)
    raise _Mismatch


def _number(text: str) -> int | float | None:
    if len(text) > 100 or not _NUMBER.fullmatch(text):
        return None
    return float(text) if set(text) & set(".eE") else int(text)


def _guess(value: Any) -> Any:
    """A value whose field has no type, by the rules of YAML 1.2."""
    if isinstance(value, Mapping):
        return {key: _guess(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_guess(item) for item in value]
    if not isinstance(value, _Plain):
        return str(value) if isinstance(value, _Written) else value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    number = _number(value)
    return None if _is_null(value) else str(value) if number is None else number


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(_describe(option) for option in arguments if option is not type(None))
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin in (tuple, list):
        return "a list" if origin is list or arguments[-1] is ... else f"a list of {len(arguments)}"
    if dataclasses.is_dataclass(hint):
        return f"a mapping with keys such as {dataclasses.fields(hint)[0].name}"
    return _KINDS.get(hint, "a mapping")
