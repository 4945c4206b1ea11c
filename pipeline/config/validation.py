"""Pydantic's validator turns a job's plain values into its records.

Each type gets a first step that reads what people write in YAML, and is otherwise strict, so that Python's "5" is not
taken for a number. Only pydantic_core is imported: the rest of Pydantic would slow the start of every command.
"""

import dataclasses
import difflib
import functools
import operator
import os
import re
import typing
from collections.abc import Mapping
from numbers import Integral
from types import NoneType
from typing import Any, Literal

from pydantic_core import ErrorDetails, PydanticCustomError, SchemaValidator, ValidationError, core_schema

from pipeline.config.fields import is_required
from pipeline.config.job import Job
from pipeline.config.yamltext import Unquoted, Written, as_structure, is_null
from pipeline.errors import ConfigError
from pipeline.io import storage

_TELLING_LETTERS = 9  # a shorter key, such as `format` or `name`, could mean something else in each section
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_RANGES: dict[tuple[str, ...], str] = {
    ("gt",): " above {gt:g}",
    ("ge",): " of {ge:g} or more",
    ("gt", "le"): " above {gt:g} and at most {le:g}",
    ("ge", "le"): " from {ge:g} to {le:g}",
}


_first = core_schema.no_info_before_validator_function


def validate_job(values: Any) -> Job:
    try:
        return _validator().validate_python(values)
    except ValidationError as errors:
        raise ConfigError(_explain(errors.errors()[0])) from None


@functools.cache
def _validator() -> SchemaValidator:
    return SchemaValidator(_schema(Job, {}))


def _schema(hint: Any, metadata: Mapping[str, Any]) -> core_schema.CoreSchema:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return core_schema.no_info_plain_validator_function(lambda value: _untyped(as_structure(value)))
    if NoneType in arguments:
        inner = _schema(functools.reduce(operator.or_, [kind for kind in arguments if kind is not NoneType]), metadata)
        return _first(lambda value: None if is_null(value) else value, core_schema.nullable_schema(inner))
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        keys = {
            own.name: core_schema.typed_dict_field(_schema(own.type, own.metadata), required=is_required(own))
            for own in dataclasses.fields(hint)
        }
        section = _first(functools.partial(_section, hint), core_schema.typed_dict_schema(keys))
        return core_schema.no_info_after_validator_function(lambda values: hint(**values), section)
    if origin is dict:
        return _first(_mapping, core_schema.dict_schema(values_schema=_schema(arguments[1], {})))
    if origin is tuple:
        items = [_schema(item, {}) for item in arguments if item is not ...]
        return _first(_items, core_schema.tuple_schema(items, variadic_item_index=0 if ... in arguments else None))
    schema: core_schema.CoreSchema
    if origin is Literal:
        expected, schema = f"one of {', '.join(arguments)}", _first(_text, core_schema.literal_schema(list(arguments)))
    elif hint == int | tuple[int, int]:
        expected = "a whole number or a list of 2"
        schema = core_schema.union_schema([_schema(option, {}) for option in arguments])
    else:
        limits = {bound: metadata[bound] for bound in ("gt", "ge", "le") if bound in metadata}
        expected, first_step = _SCALARS[hint]
        expected += _RANGES.get(tuple(limits), "").format_map(limits)
        schema = _first(first_step, {"type": hint.__name__, "strict": True, **limits})
    return core_schema.custom_error_schema(schema, "expected", custom_error_message=expected)


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, str | os.PathLike) else value


def _number(value: Any) -> Any:
    """None for what is not a number of a usable size."""
    if isinstance(value, Written):
        value = _written_number(value.strip())
    if isinstance(value, Integral) and not isinstance(value, bool):  # NumPy's too
        value = int(value)
    return value if (type(value) is int or isinstance(value, float)) and abs(value) < 2**64 else None


def _whole_number(value: Any) -> Any:
    number = _number(value)
    return int(number) if number is not None and number == int(number) else None


def _written_number(text: str) -> int | float | None:
    if len(text) > 100 or not _NUMBER.fullmatch(text):
        return None
    return float(text) if set(text) & set(".eE") else int(text)


def _untyped(value: Any) -> Any:
    """A value whose field has no type, by the rules of YAML 1.2."""
    if isinstance(value, Mapping):
        return {key: _untyped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_untyped(item) for item in value]
    if not isinstance(value, Unquoted):
        return str(value) if isinstance(value, Written) else value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    number = _written_number(value)
    return None if is_null(value) else str(value) if number is None else number


def _items(value: Any) -> Any:
    value = as_structure(value)
    return value if isinstance(value, list | tuple) else [] if is_null(value) else [value]


def _mapping(value: Any, expected: Any = "a mapping") -> dict[str, Any]:
    value = {} if is_null(value) else as_structure(value)
    if isinstance(value, type) and hasattr(value, "model_json_schema"):  # a Pydantic class
        value = value.model_json_schema()
    if not isinstance(value, Mapping):
        raise PydanticCustomError("expected", expected)
    return {str(key): item for key, item in value.items()}


def _section(kind: Any, value: Any) -> Any:
    fields = {own.name: own for own in dataclasses.fields(kind)}
    values = _mapping(
        vars(value) if isinstance(value, kind) else value, f"a mapping with keys such as {next(iter(fields))}"
    )
    for key, item in list(values.items()):
        if key not in fields:
            raise PydanticCustomError("unknown", "", {"key": key, "keys": list(fields)})
        if is_required(fields[key]) and (is_null(item) or item == ""):
            del values[key]  # so that it is reported as missing
    return values


def _boolean(value: Any) -> Any:
    return _BOOLEANS.get(value.strip().lower()) if isinstance(value, Written) else value


_SCALARS = {
    str: ("text", _text),
    int: ("a whole number", _whole_number),
    float: ("a number", _number),
    bool: ("true or false", _boolean),
}


def _explain(error: ErrorDetails) -> str:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).removeprefix(".")
    if error["type"] == "unknown":
        return _explain_unknown(path and f"{path}.", **error["ctx"])
    if error["type"] == "missing":
        section = path.partition(".")[0]
        flag = f", or pass --{section}" if section in ("input", "output", "model") else ""
        return f"{path} is missing: set it in the job file{flag}."
    value = error["input"]
    shown = "empty" if is_null(value) else "a mapping" if isinstance(value, Mapping) else storage.redact(repr(value))
    advice = ": use plain spaces in place of no-break spaces" if "\\xa0" in shown else ""
    return f"{path or 'A job'} must be {error['msg']}, not {shown[:60]}{advice}."


def _explain_unknown(prefix: str, key: str, keys: list[str]) -> str:
    least = 2 / 3 if len(key) == 3 else 3 / 4  # one wrong letter, or one in four
    meant = [prefix + near for near in difflib.get_close_matches(key.lower(), keys, 1, least)]
    for section in dataclasses.fields(Job) if not prefix or len(key) >= _TELLING_LETTERS else ():
        kinds = (section.type, *typing.get_args(section.type))
        if any(key in getattr(kind, "__dataclass_fields__", ()) for kind in kinds):
            meant.append(f"tasks.NAME.{key}" if section.name == "tasks" else f"{section.name}.{key}")
    advice = f"did you mean {meant[0]!r}?" if meant else f"the keys here are {', '.join(keys)}."
    return f"Unknown key {prefix + key!r}: {advice}"
