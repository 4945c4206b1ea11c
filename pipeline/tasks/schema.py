"""A task that is answered in JSON: which schemas a Parquet column can hold, and whether an answer fits."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NoReturn

import pyarrow as pa

from pipeline.config.coordinates import Coordinates
from pipeline.config.job import Job
from pipeline.config.task import TaskConfig
from pipeline.engines.base import Engine
from pipeline.errors import ConfigError, RowError, require
from pipeline.models.base import Family
from pipeline.records import Answer, Prompt, Request
from pipeline.tasks.answering import ConstrainedTask, generate, sampling_of
from pipeline.tasks.confidence import ending_tokens, shaped_like, value_probabilities
from pipeline.tasks.coordinates import map_shapes, moved, with_pixel_types
from pipeline.tasks.enums import opening_tokens, own_openings
from pipeline.tasks.task import Settings

_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_KINDS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_IMPLIED_KINDS = {"properties": "object", "items": "array", "prefixItems": "array"}
_DEFINITIONS = ("$defs", "definitions")
_MAX_NODES = 10_000
_MAX_DEPTH = 48  # objects and arrays inside one another; Parquet readers refuse 50 lists
_MAX_WATCHED = 128  # the tokens whose probabilities vLLM can give at each step
# With free white space a small model can pad an answer until its tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class SchemaTask(ConstrainedTask):
    guided = True

    def __init__(self, name: str, job: Job, family: Family) -> None:
        super().__init__(name, job, family)
        self.schema = normalise_schema(self.config.schema or {}, f"tasks.{name}.schema")
        self.lead = self.answering_family.answer_lead  # what the chat puts between the prompt or thought and the JSON
        self.answer_room = len(self.lead) + 1
        self.endings = ending_tokens(self.family) if self.config.confidence else {}
        room = _MAX_WATCHED - len(self.endings) if self.config.confidence else 0
        self.openings = opening_tokens(self.family, self.schema, room)
        if coordinates := self.config.coordinates:
            require(
                coordinates.frame == "upright" or job.media.measure,
                f"tasks.{name}.coordinates.frame is stored, which needs each orientation: set media.measure to true.",
            )
            require(
                coordinates.units != "input" or family.has_tower,
                f"tasks.{name}.coordinates.units cannot be input: only vLLM knows how {family.config.name} resizes.",
            )

    @staticmethod
    def check(name: str, config: TaskConfig) -> None:
        schema = normalise_schema(config.schema or {}, f"tasks.{name}.schema")
        if config.coordinates:
            with_pixel_types(json.loads(schema), config.coordinates, f"tasks.{name}.coordinates")

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"schema": self.schema}

    def key_settings(self) -> dict[str, Any]:
        return super().key_settings() | {"schema": self.schema}

    async def fill(self, answer: Answer, engine: Engine, prompt: Prompt, request: Request) -> None:
        sampling = sampling_of(request)
        if self.thinks_first:
            prompt, sampling = await self.think(answer, engine, prompt, sampling)
        prompt = prompt.then(self.lead)
        sampling = replace(sampling, schema=self.schema, max_tokens=max(1, sampling.max_tokens - len(self.lead)))
        watched = tuple(self.endings | self.openings) if self.config.confidence else None
        completion = await generate(answer, engine, prompt, replace(sampling, watched=watched))
        answer["text"] = completion.text
        try:
            check_answer(self.schema, completion.text)
        except RowError:
            if completion.finish_reason != "length":
                raise
            raise RowError("invalid_answer", "The answer's JSON was cut short: raise the task's max_tokens.") from None
        if self.config.confidence:
            openings = own_openings(self.schema, completion.text, self.openings)
            answer["probabilities"] = value_probabilities(self.family, completion, self.endings, openings)

    @staticmethod
    def column(settings: Settings, answers: pa.Table) -> pa.Array:
        texts = ConstrainedTask.column(settings, answers).to_pylist()
        if "coordinates" not in settings:
            return typed_values(settings["schema"], texts)
        coordinates = Coordinates(**settings["coordinates"])
        values = [
            text and map_shapes(json.loads(text), coordinates, partial(moved, transform=transform))
            for text, transform in zip(texts, answers["transform"].to_pylist(), strict=True)
        ]
        return pa.array(values, _type_of(with_pixel_types(json.loads(settings["schema"]), coordinates)))

    @staticmethod
    def info_fields(settings: Settings, answers: pa.Table) -> dict[str, pa.Array]:
        fields = {"text": answers["text"].cast(pa.string())}
        if settings.get("confidence"):
            texts, chances = ConstrainedTask.column(settings, answers).to_pylist(), answers["probabilities"].to_pylist()
            fields["confidence"] = shaped_like(texts, chances, column_type(settings["schema"]))
            fields["lowest_probability"] = pa.array([min(own) if own else None for own in chances], pa.float64())
        return fields


def normalise_schema(schema: dict[str, Any], setting: str) -> str:
    """As JSON, with references resolved and objects closed. Raises ConfigError for what cannot be generated."""
    import jsonschema
    from llguidance import LLMatcher

    try:
        text = json.dumps(_Normaliser(schema, setting).visit(schema, "", ()) | {"x-guidance": _SPACING})
        jsonschema.Draft202012Validator.check_schema(json.loads(text))
        column_type(text)
    except jsonschema.SchemaError as error:
        raise ConfigError(f"{setting} is not a valid JSON Schema: {error.message}.") from None
    except RecursionError:
        raise ConfigError(f"{setting} is nested too deeply: the limit is {_MAX_DEPTH} levels.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise ConfigError(f"{setting} is not supported: {error}.") from None
    if problem := LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(text)):
        raise ConfigError(f"{setting} cannot guide the model: {' '.join(problem.split())[:300].rstrip('.')}.")
    return text


class _Normaliser:
    def __init__(self, root: dict[str, Any], setting: str) -> None:
        self._setting, self._nodes = setting, 0
        self._named = {f"#/{part}/{name}": node for part in _DEFINITIONS for name, node in root.get(part, {}).items()}

    def visit(self, node: Any, path: str, inside: tuple[str, ...], depth: int = 0) -> dict[str, Any]:
        self._nodes += 1
        if self._nodes > _MAX_NODES:
            self._refuse(path, "is too large")
        if depth > _MAX_DEPTH:
            raise RecursionError
        if not isinstance(node, dict):
            self._refuse(path, "must be a schema with a type")
        node = {key: value for key, value in node.items() if key not in (*_DEFINITIONS, "$schema", "$id")}
        if (name := node.pop("$ref", None)) is not None:
            if name in (*inside, "#"):
                self._refuse(path, "is recursive, which a Parquet column cannot be")
            if name not in self._named:
                self._refuse(path, f"refers to {name}, which is not in its own $defs")
            return self.visit(self._named[name] | node, path, (*inside, name), depth)
        if "anyOf" in node:
            return node | {"anyOf": [self.visit(option, path, inside, depth) for option in node["anyOf"]]}
        for keyword in ("oneOf", "allOf", "patternProperties"):
            if keyword in node:
                self._refuse(path, f"uses {keyword}, which has no one column type")
        kinds = self._kinds(node, path)
        node["type"] = kinds if len(kinds) > 1 else kinds[0]
        visit = partial(self.visit, inside=inside, depth=depth + 1)
        if "array" in kinds:
            if places := node.get("prefixItems"):
                node["prefixItems"] = [visit(item, f"{path}[{at}]") for at, item in enumerate(places)]
            closed = places and isinstance(node.get("items", False), bool)
            node["items"] = False if closed else visit(node.get("items"), f"{path}[]")
        if "object" in kinds and node.get("properties"):
            fields = node["properties"].items()
            node["properties"] = {name: visit(field, f"{path}.{name}") for name, field in fields}
            node["additionalProperties"] = False
        elif "object" in kinds:
            if not isinstance(node.get("additionalProperties"), dict):
                self._refuse(path, "is an object without properties")
            node["additionalProperties"] = visit(node["additionalProperties"], f"{path}.*")
        return node

    def _kinds(self, node: dict[str, Any], path: str) -> list[str]:
        if "type" in node:  # YAML reads a bare `null` as no value
            kinds = [kind or "null" for kind in (node["type"] if isinstance(node["type"], list) else [node["type"]])]
        elif "enum" in node or "const" in node:
            kinds = sorted({_KINDS.get(type(value), "?") for value in node.get("enum", [node.get("const")])})
        else:
            kinds = list(dict.fromkeys(kind for key, kind in _IMPLIED_KINDS.items() if key in node))
        if not kinds or not set(kinds) <= {*_SCALARS, "null", "object", "array"}:
            self._refuse(path, f"needs a type: one of object, array, {', '.join(_SCALARS)}")
        return kinds

    def _refuse(self, path: str, reason: str) -> NoReturn:
        place = f" at {path.lstrip('.')}" if path else ""
        raise ConfigError(f"{self._setting}{place} {reason}.")


@lru_cache(64)
def column_type(schema: str) -> pa.DataType:
    """For a normalised schema."""
    return _type_of(json.loads(schema))


def _type_of(node: dict[str, Any]) -> pa.DataType:
    if "anyOf" in node:
        types = {_type_of(option) for option in node["anyOf"] if option.get("type") != "null"}
    else:
        kinds = node["type"] if isinstance(node["type"], list) else [node["type"]]
        types = {_SCALARS.get(kind) or _nested_type(node, kind) for kind in kinds if kind != "null"}
    if types == {pa.int64(), pa.float64()}:
        return pa.float64()
    if len(types) != 1:
        raise ValueError(f"a value needs one type besides null, not {' or '.join(sorted(map(str, types))) or 'none'}")
    return types.pop()


def _nested_type(node: dict[str, Any], kind: str) -> pa.DataType:
    if kind == "array":
        return pa.list_(_type_of({"anyOf": [item for item in (*node.get("prefixItems", ()), node["items"]) if item]}))
    if node.get("properties"):
        return pa.struct([(name, _type_of(field)) for name, field in node["properties"].items()])
    return pa.map_(pa.string(), _type_of(node["additionalProperties"]))


def typed_values(schema: str, answers: list[str | None]) -> pa.Array:
    return pa.array([answer and json.loads(answer) for answer in answers], column_type(schema))


def check_answer(schema: str, text: str) -> None:
    """Raises RowError unless the text is JSON that fits both the schema and its column."""
    try:
        problem = next(iter(_validator(schema)(json.loads(text))), None)
        if problem is None:
            typed_values(schema, [text])
            return
        reason = problem.message
    except (ValueError, OverflowError, RecursionError, pa.ArrowException) as error:
        reason = str(error)
    raise RowError("invalid_answer", f"The answer does not fit the task's schema: {reason[:300]}")


@lru_cache(64)
def _validator(schema: str) -> Callable[[Any], Any]:
    import jsonschema

    return jsonschema.Draft202012Validator(json.loads(schema)).iter_errors
