"""Writes docs/reference.md from the code: python docs/generator/generate.py"""

import argparse
import ast
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jinja2
import yaml

import pipeline
from pipeline.cli import _parser
from pipeline.config.jobschema import job_schema
from pipeline.driver.summary import Plan, Summary

HERE = Path(__file__).parent
PAGE = HERE.parent / "reference.md"
DESCRIPTIONS = yaml.safe_load((HERE / "descriptions.yaml").read_text())

Schema = dict[str, Any]
Row = tuple[str, ...]

_KINDS = {"string": "text", "integer": "integer", "number": "number", "boolean": "true or false", "object": "mapping"}
_BOUNDS = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "up to"}


def render() -> str:
    in_run, in_plan = Summary().as_dict(), Plan().as_dict()
    _require_described("summary", in_run | in_plan)
    _require_described("errors", error_codes(Path(pipeline.__file__).parent))
    commands = dict(_commands())
    job_flags = [flag for flag in commands["peek"]["flags"] if flag in commands["k8s"]["flags"]]
    sections = job_schema()["properties"]
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    return environment.from_string((HERE / "reference.md.jinja").read_text()).render(
        DESCRIPTIONS,
        commands=commands,
        job_flags=job_flags,
        sections={name: (part["description"], list(_keys(name, part))) for name, part in sections.items()},
        in_run=in_run,
        in_plan=in_plan,
    )


def error_codes(package: Path) -> set[str]:
    """Every code that is spelled out in a call of RowError, or as a class's `_error_code`."""
    nodes = [node for path in package.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    named = (node.value for node in nodes if isinstance(node, ast.Assign) and "_error_code =" in ast.unparse(node))
    calls = (node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("RowError"))
    codes = (code for call in calls for code in (*call.args[:1], *(k.value for k in call.keywords if k.arg == "code")))
    return {text for code in (*codes, *named) for text in _spelled(code)}


def _spelled(code: ast.expr) -> list[str]:
    if isinstance(code, ast.IfExp):
        return _spelled(code.body) + _spelled(code.orelse)
    return [code.value] if isinstance(code, ast.Constant) else []


def _require_described(section: str, names: Iterable[str]) -> None:
    if differing := sorted(set(names) ^ DESCRIPTIONS[section].keys()):
        raise ValueError(f"The code and `{section}` in {HERE / 'descriptions.yaml'} differ on: {', '.join(differing)}.")


def _commands() -> Iterator[tuple[str, dict[str, Any]]]:
    [choice] = (action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in choice.choices.items():
        flags = [_flag(action) for action in parser._actions if action.dest != "help"]
        yield name, {"description": parser.description, "flags": flags}


def _flag(action: argparse.Action) -> Row:
    value = [] if action.nargs == 0 else [str(action.metavar or action.dest.upper())]
    default = "required" if action.required else f"`{action.default}`" if action.default else ""
    meaning = str(action.help) % vars(action)
    return " ".join([*action.option_strings, *value]), default, f"{meaning[0].upper()}{meaning[1:].rstrip('.')}."


def _keys(path: str, schema: Schema) -> Iterator[Row]:
    """A row for each key below `path`."""
    shape = _shapes(schema)[0]
    shape = shape.get("items", shape) if isinstance(shape.get("items"), dict) else shape
    if isinstance(named := shape.get("additionalProperties"), dict):
        yield from _keys(f"{path}.NAME", named)
    for name, key in shape.get("properties", {}).items():
        default = "" if key.get("default") in (None, []) else f"`{json.dumps(key['default']).strip(chr(34))}`"
        default = "required" if name in shape.get("required", ()) else default
        yield f"{path}.{name}", _kind(key), default, ", ".join(key["invalidates"]), key["description"]
        yield from _keys(f"{path}.{name}", key)


def _shapes(schema: Schema) -> list[Schema]:
    return [shape for shape in schema.get("anyOf", [schema]) if shape.get("type") != "null"]


def _kind(schema: Schema) -> str:
    """The values that a key takes, in words."""
    shapes = _shapes(schema)
    shape = shapes[0]
    if "enum" in shape:
        return ", ".join(f"`{value}`" for value in shape["enum"])
    if shape["type"] == "array":
        return f"list of {_kind(shape['items'])}"
    kind = _KINDS[shape["type"] if isinstance(shape["type"], str) else shape["type"][0]]
    limits = schema | shape
    words = [kind, *(f"{word} {limits[bound]:,g}" for bound, word in _BOUNDS.items() if bound in limits)]
    return " ".join(words) + " or `[min, max]`" * any(other.get("maxItems") == 2 for other in shapes)


if __name__ == "__main__":
    PAGE.write_text(render())
