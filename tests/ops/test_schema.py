"""The job file's JSON Schema, against the loader."""

import json
from functools import reduce

import pytest
import yaml
from jsonschema import Draft7Validator

from pipeline.config.coordinates import Coordinates
from pipeline.config.job import Job
from pipeline.config.jobfile import load_job
from pipeline.config.jobschema import job_schema
from pipeline.config.steps import Cascade, Retry
from pipeline.config.task import HiddenStatesConfig, TaskConfig
from pipeline.errors import ConfigError
from tests.ops.support import ROOT

SCHEMA = job_schema()
VALIDATOR = Draft7Validator(SCHEMA)
LEAST = {"input": {"uri": "in"}, "output": {"uri": "out"}, "model": {"name": "a/b"}}
NEEDED = {
    "examples": {"prompt": "Is it?", "answer": "Yes"},
    "model": {"name": "a/c"},
    "coordinates": {"units": "0-1"},
    "cascade": {"model": {"name": "a/small"}},
}
VALUES = [None, True, -1, 0, 1, 0.5, 5000, "word", [], ["a", "b"], [1, 2], [1, 2, 3], {}, {"a": {}}]


def settings(schema=SCHEMA, path=()):
    """Every key's path and schema."""
    for option in schema.get("anyOf", [schema]):
        named = option.get("properties", {})
        if "properties" in (option.get("additionalProperties") or {}):
            named = {"name": option["additionalProperties"]}
        for key, inner in named.items():
            yield (*path, key), inner
            yield from settings(inner, (*path, key))


def with_value(tree, path, value):
    if not path:
        return value
    return tree | {path[0]: with_value(tree.get(path[0], NEEDED.get(path[0], {})), path[1:], value)}


def test_the_shipped_schema_is_current():
    Draft7Validator.check_schema(SCHEMA)
    shipped = json.loads((ROOT / "conf/job.schema.json").read_text())
    assert shipped == SCHEMA, "run: python -m pipeline.config.jobschema > conf/job.schema.json"


@pytest.mark.parametrize("path", sorted((ROOT / "conf").glob("*.yaml")), ids=lambda path: path.name)
def test_the_shipped_jobs_pass_it(path):
    VALIDATOR.validate(yaml.safe_load(path.read_text()))


@pytest.fixture
def _no_rules_between_keys(monkeypatch):
    """They are not the schema's concern."""
    sections = map(type, vars(load_job(LEAST)).values())
    for kind in (*sections, Job, TaskConfig, HiddenStatesConfig, Retry, Cascade, Coordinates):
        if hasattr(kind, "__post_init__"):
            monkeypatch.setattr(kind, "__post_init__", lambda _: None)


@pytest.mark.usefixtures("_no_rules_between_keys")
def test_it_agrees_with_the_loader_on_every_key():
    assert {("tasks", "name", "choices"), ("output", "state")} < dict(settings()).keys()
    disagreements = []
    for path, schema in settings():
        choices = [choice for option in schema.get("anyOf", [schema]) for choice in option.get("enum", ())]
        for value in VALUES + choices:
            job = with_value(LEAST, path, value)
            try:
                loads = bool(load_job(job))
            except ConfigError:
                loads = False
            if loads != VALIDATOR.is_valid(job):
                disagreements.append((path, value, loads))
    assert disagreements == []


@pytest.mark.usefixtures("_no_rules_between_keys")
def test_its_defaults_are_the_loaders():
    least = LEAST | {"tasks": {"name": {}}}
    defaults = [(path, schema["default"]) for path, schema in settings() if "default" in schema]
    assert defaults
    for path, value in defaults:
        without = with_value(least, path, None)
        del reduce(dict.get, path[:-1], without)[path[-1]]
        assert load_job(with_value(least, path, value)) == load_job(without), path


def test_every_key_has_a_description_and_says_what_it_invalidates():
    keys = {path: schema for path, schema in settings() if path != ("tasks", "name")}
    assert [path for path, schema in keys.items() if not schema.get("description", "").endswith(".")] == []
    assert [path for path, schema in keys.items() if len(path) > 1 and not schema.get("invalidates")] == []
