"""Load a job from a YAML or JSON file or from a mapping, with overrides."""

import contextlib
import dataclasses
import json
import os
import types
from collections.abc import Mapping
from typing import Any

from pipeline.config.job import Job
from pipeline.config.validation import validate_job
from pipeline.config.yamltext import FromFlag, as_structure, is_null, parse_yaml
from pipeline.errors import ConfigError
from pipeline.io import storage
from pipeline.io.text import encoding_of

_MAX_BYTES = 4 << 20


def load_job(
    source: str | os.PathLike[str] | Mapping[str, Any] | None,
    overrides: Mapping[str, object] = types.MappingProxyType({}),
) -> Job:
    """Overrides are keyed by dotted path, and later ones win."""
    tree = source if source is None or isinstance(source, Mapping) else read_job_file(os.fspath(source))
    try:
        for path, value in overrides.items():
            tree = _override(tree, path.split("."), value)
        return validate_job(tree)
    except RecursionError:
        raise ConfigError("The job's settings are nested too deeply.") from None


def parse_setting(setting: str) -> tuple[str, object]:
    path, equals, value = setting.partition("=")
    if not equals or not all(path.strip().split(".")):
        raise ConfigError(f"--set takes key.path=value, not {storage.redact(setting)!r}.")
    text = FromFlag(value)
    text.path = path.strip()
    return text.path, text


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
    tree = parse_yaml(text, name)
    if not isinstance(tree, dict) and not is_null(tree):
        raise ConfigError(f"{name} must hold sections such as input: and model:; pass data with --input.")
    return tree if isinstance(tree, dict) else {}


def _override(tree: Any, keys: list[str], value: object, depth: int = 0) -> Any:
    if depth == len(keys):
        return value
    tree = {} if is_null(tree) else as_structure(tree)
    if dataclasses.is_dataclass(tree):
        tree = vars(tree)
    if not isinstance(tree, Mapping):
        raise ConfigError(f"{'.'.join(keys)} cannot be set, because {'.'.join(keys[:depth])} is not a mapping.")
    return {**tree, keys[depth]: _override(tree.get(keys[depth]), keys, value, depth + 1)}
