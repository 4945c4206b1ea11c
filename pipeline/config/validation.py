"""Pydantic turns a job's plain values into its records.

Its validator is made from the records' annotations. Each type in it gets a first step that reads what people write in
YAML, and is otherwise strict, so that Python's "5" is not taken for a number.
"""

import dataclasses
import difflib
import functools
import os
import re
import typing
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import ErrorDetails, PydanticCustomError, SchemaValidator, ValidationError, core_schema

from pipeline.config.job import Job
from pipeline.config.yamltext import Unquoted, Written, as_structure, is_null
from pipeline.errors import ConfigError
from pipeline.io import storage

_TELLING_LETTERS = 9  # a shorter key, such as `format` or `name`, could mean something else in each section
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_TYPE_NAMES = {"str": "text", "int": "a whole number", "float": "a number", "bool": "true or false"}
_RANGES = {
    ("gt",): " above {gt:g}",
    ("ge",): " of {ge:g} or more",
    ("gt", "le"): " above {gt:g} and at most {le:g}",
    ("ge", "le"): " from {ge:g} to {le:g}",
}


def validate_job(values: Any) -> Job:
    try:
        return _validator().validate_python(values)
    except ValidationError as errors:
        raise ConfigError(_explain(errors.errors()[0])) from None


@functools.cache
def _validator() -> SchemaValidator:
    return SchemaValidator(_adapt(TypeAdapter(Job).core_schema))


def _adapt(schema: Any) -> Any:
    """Pydantic's core schema, with each type's first step, and with errors that say what was expected."""
    if isinstance(schema, list):
        return list(map(_adapt, schema))
    if not isinstance(schema, dict):
        return schema
    kind, adapted = schema.get("type"), {key: _adapt(value) for key, value in schema.items()}
    first_step = functools.partial(_section, schema["cls"]) if kind == "dataclass" else _FIRST_STEPS.get(kind)
    if first_step is None:
        return adapted
    if kind not in (*_TYPE_NAMES, "literal", "union"):
        return core_schema.no_info_before_validator_function(first_step, adapted)
    checked = core_schema.no_info_before_validator_function(first_step, adapted | {"strict": True})
    return core_schema.custom_error_schema(checked, "expected", custom_error_message=_describe(schema))


def _describe(schema: Any) -> str:
    if schema["type"] == "union":
        return " or ".join(map(_describe, schema["choices"]))
    if schema["type"] == "literal":
        return "one of " + ", ".join(schema["expected"])
    if schema["type"] == "tuple":
        return f"a list of {len(schema['items_schema'])}"
    bounds = tuple(bound for bound in ("gt", "ge", "le") if bound in schema)
    return _TYPE_NAMES[schema["type"]] + _RANGES.get(bounds, "").format_map(schema)


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, str | os.PathLike) else value


def _number(value: Any) -> Any:
    """None for what is not a number of a usable size."""
    if isinstance(value, Written):
        value = _written_number(value.strip())
    return value if (type(value) is int or isinstance(value, float)) and abs(value) < 2**64 else None


def _whole_number(value: Any) -> Any:
    number = _number(value)
    return int(number) if isinstance(number, float) and number.is_integer() else number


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
    if isinstance(value, kind):
        return value
    fields = {own.name: own for own in dataclasses.fields(kind)}
    values = _mapping(value, f"a mapping with keys such as {next(iter(fields))}")
    for key, item in list(values.items()):
        if key not in fields:
            raise PydanticCustomError("unknown", "", {"key": key, "keys": list(fields)})
        if fields[key].default is fields[key].default_factory and (is_null(item) or item == ""):
            del values[key]  # it has no default, so Pydantic reports it as missing
    return values


_FIRST_STEPS: dict[Any, Callable[[Any], Any]] = {
    "str": _text,
    "literal": _text,
    "int": _whole_number,
    "float": _number,
    "bool": lambda value: _BOOLEANS.get(value.strip().lower()) if isinstance(value, Written) else value,
    "nullable": lambda value: None if is_null(value) else value,
    "union": lambda value: value,
    "any": lambda value: _untyped(as_structure(value)),
    "tuple": _items,
    "dict": _mapping,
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
