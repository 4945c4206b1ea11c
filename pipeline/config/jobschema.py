"""The JSON Schema of a job file, for editors: python -m pipeline.config.jobschema > conf/job.schema.json

It holds keys, types and defaults. Ranges and the rules between keys are the loader's alone.
"""

import dataclasses
import json
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

from pipeline.config.job import Job

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def job_schema() -> dict[str, Any]:
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "mmpipe job", **_schema(Job)}


def _schema(hint: Any) -> dict[str, Any]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any or hint is object:
        return {}
    if origin in (typing.Union, types.UnionType):
        return _any_of([_schema(option) for option in arguments])
    if origin is Literal:
        return {"enum": list(arguments)}
    if origin is list or (origin is tuple and arguments[-1] is ...):  # one item, or none, may stand alone
        return _any_of([{"type": "array", "items": _schema(arguments[0])}, _schema(arguments[0]), {"type": "null"}])
    if origin is tuple:
        size = len(arguments)
        return {"type": "array", "items": list(map(_schema, arguments)), "minItems": size, "maxItems": size}
    if origin in (dict, Mapping):
        return {"type": ["object", "null"], "additionalProperties": _schema(arguments[1])}
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return _record(hint)
    return {"type": _TYPES[hint]}


def _any_of(options: list[dict[str, Any]]) -> dict[str, Any]:
    flat = [inner for option in options for inner in option.get("anyOf", [option])]
    options = [option for place, option in enumerate(flat) if option not in flat[:place]]
    if all(list(option) == ["type"] and isinstance(option["type"], str) for option in options):
        return {"type": [option["type"] for option in options]}
    return {"anyOf": options}


def _record(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    properties, required = {}, []
    for field in dataclasses.fields(kind):
        if not field.init:
            continue
        properties[field.name] = _schema(hints[field.name])
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            required.append(field.name)
        elif field.default not in (None, dataclasses.MISSING):
            properties[field.name]["default"] = (
                list(field.default) if isinstance(field.default, tuple) else field.default
            )
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | ({"required": required} if required else {"type": ["object", "null"]})


if __name__ == "__main__":
    print(json.dumps(job_schema(), indent=2))
