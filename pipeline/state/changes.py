"""Whether a job may add to an output that other settings produced."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from pipeline import storage
from pipeline.errors import ConfigError
from pipeline.keys import hash_values
from pipeline.recipe import Recipe
from pipeline.records import Shard
from pipeline.state.manifest import Manifest

_SELECTION = ("limit", "sample", "filter")


def stored_settings(recipe: Recipe) -> dict[str, Any]:
    source = recipe.job.input
    selection = {name: getattr(source, name) for name in _SELECTION}
    selection["place"] = hash_values(storage.redact(storage.absolute(source.uri)))
    return json.loads(json.dumps(recipe.settings | {"input": selection}))


def refuse_changes(manifest: Manifest, settings: dict[str, Any], shards: Sequence[Shard]) -> None:
    """New tasks, more rows and a moved input are additions. Anything else would replace or drop results."""
    old = manifest.settings
    if not old:
        return
    tasks = {name: task for name, task in settings["tasks"].items() if name in old["tasks"]}
    changes = list(_differences(old | {"input": None}, settings | {"input": None, "tasks": tasks}))
    for name in _SELECTION:
        before, now = old["input"][name], settings["input"][name]
        widened = not now or (name != "filter" and before is not None and now > before)
        if now != before and not widened:
            changes.append(f"input.{name} was {before!r} and is now {now!r}")
    moved = old["input"]["place"] != settings["input"]["place"]
    if moved and not any(shard.name in manifest.entries for shard in shards):
        changes.append("input.uri has changed and holds none of the earlier shards")
    if changes:
        raise ConfigError(
            f"The output was made with other settings ({'; '.join(changes)}): "
            "pass --update to redo it, or choose another output."
        )


def _differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), f"{path}.{name}".lstrip("."))
    elif isinstance(old, dict) and new is None:
        yield f"{path} is gone"
    elif old != new:
        yield f"{path} was {old!r} and is now {new!r}"
