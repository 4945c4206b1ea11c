"""Whether a job may add to an output that other settings produced."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from pipeline.config.fields import declared
from pipeline.config.input import InputConfig
from pipeline.config.job import Job
from pipeline.errors import ConfigError
from pipeline.io import storage
from pipeline.planning.resolved import ResolvedJob
from pipeline.state.manifest import Manifest


def stored_settings(resolved: ResolvedJob) -> dict[str, Any]:
    return json.loads(json.dumps(resolved.settings))


def stored_source(job: Job) -> dict[str, Any]:
    sections = {name: asdict(getattr(job, name)) for name in ("input", "media", "dedupe")}
    sections["input"]["uri"] = storage.redact(storage.absolute(job.input.uri))
    sections["model"] = {"name": job.model and storage.redact(job.model.name)}
    return json.loads(json.dumps(sections))


def spelled_as_stored(job: Job, stored: Manifest) -> Job:
    """Spell the background as the output did, so that changing `white` to `#ffffff` invalidates nothing."""
    media = replace(job.media, background=stored.settings.get("media", {}).get("background", job.media.background))
    return replace(job, media=media) if media.background_rgb == job.media.background_rgb else job


def refuse_changes(stored: Manifest, new: Manifest) -> None:
    """New tasks, more rows and a moved input are additions. Anything else would replace or drop results."""
    old, settings = stored.settings, new.settings
    if not old:
        return
    tasks = {name: task for name, task in settings["tasks"].items() if name in old["tasks"]}
    changes = list(_differences(old, settings | {"tasks": tasks}))
    if "dedupe" not in old:  # `by` decides every media key
        changes += _differences(stored.source["dedupe"]["by"], new.source["dedupe"]["by"], "dedupe.by")
    for own in declared(InputConfig, "output"):
        before, now = stored.source["input"].get(own.name, own.default), new.source["input"][own.name]
        if now == before:
            continue
        if own.name == "uri":
            if stored.entries.keys().isdisjoint(new.entries):
                changes.append("input.uri has changed and holds none of the earlier shards")
        elif now and not (type(before) in (int, float) and now > before):  # a lifted or raised limit only adds rows
            changes.append(f"input.{own.name} was {before!r} and is now {now!r}")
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
