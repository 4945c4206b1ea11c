"""A job as one command line, so that a manifest holds all of it and a retry runs the same."""

import json
import re
import shlex
from collections.abc import Iterator
from typing import Any

from pipeline.config.fields import changed_settings
from pipeline.config.job import Job
from pipeline.errors import ConfigError
from pipeline.io import storage

SKIP_IF_BUSY = "--skip-if-busy"

_TEXTS = ("prompt", "system", "answer", "choices", "stop", "filter", "when")
_MAX_BYTES = 120_000  # KubeRay makes one argument of it, and Linux allows 128 KiB
_SECRET_KEY = re.compile(r"^token$|(hf|access|auth|sas|session)_token|(api|access|account)_key|secret|password")
# Kubernetes rewrites $$ and $(NAME) in a container's arguments, and YAML refuses or folds the others.
_UNSAFE = re.compile("[$\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")


def entrypoint(job: Job) -> str:
    words = ["mmpipe", "run"]
    for section, values in changed_settings(job).items():
        for path in _secrets(values, section):
            raise ConfigError(f"{path} holds a credential, which a manifest would show: put it in a Secret (--secret).")
        text = json.dumps(values, ensure_ascii=False)
        words += ["--set", section + "=" + _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)]
    command = shlex.join(words)
    if len(command.encode()) > _MAX_BYTES:
        raise ConfigError(
            f"The job is over {_MAX_BYTES:,} bytes, too long for a manifest: move long prompts to a column."
        )
    return command


def _secrets(value: Any, path: str, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from () if name == "schema" and path != "tasks" else _secrets(item, f"{path}.{name}", name)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, path, key)
    elif isinstance(value, str) and key not in _TEXTS:
        # In these stores a question mark is a pattern's wildcard, and no query.
        text = value.replace("?", "") if storage.scheme(value) in ("file", "s3", "gs", "gcs") else value
        if _SECRET_KEY.search(key.lower().replace("-", "_")) or storage.redact(text) != text:
            yield path
