"""How a setting is declared. The docstring under each field is its description in the schema and the manual."""

from dataclasses import MISSING, Field, field, fields, is_dataclass
from typing import Any, Literal

# What a change to a setting invalidates:
#   index    The input is read again, on CPUs. Stored answers are kept.
#   answers  The model is asked again, and an existing output is redone only with --update.
#   output   Rows or columns change, and an existing output is redone only with --update, unless rows are only added.
#   nothing  The setting changes how a job runs, and not what it gives.
Invalidates = Literal["index", "answers", "output", "nothing"]
REQUIRED = MISSING


def setting(default: Any, *invalidates: Invalidates, always: bool = False, **limits: float) -> Any:
    """A field of a section. The `limits` are Pydantic's gt, ge and le, and a callable `default` makes the default.

    A setting enters stored keys only when it differs from its default, so that adding one changes no key.
    `always` marks those that 0.1.0 stored even at their defaults. Never add or remove it.
    """
    metadata = {"json_schema_extra": {"invalidates": list(invalidates)}, "always": always, **limits}
    if callable(default):
        return field(default_factory=default, metadata=metadata, hash=False)
    return field(default=default, metadata=metadata)


def is_required(own: Field[Any]) -> bool:
    return own.default is MISSING and own.default_factory is MISSING


def declared(section: Any, *kinds: Invalidates) -> list[Field[Any]]:
    """The section's fields that invalidate any of these."""
    return [
        own
        for own in fields(section)
        if set(kinds) & set(own.metadata.get("json_schema_extra", {}).get("invalidates", ()))
    ]


def changed_settings(value: Any, *kinds: Invalidates) -> Any:
    """A job or a part of it as JSON values, without the settings that are at their defaults.

    With `kinds`, it is what goes into stored keys: the settings that invalidate these, with those marked `always`.
    """
    if isinstance(value, dict):
        return {key: changed_settings(item, *kinds) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [changed_settings(item, *kinds) for item in value]
    if not is_dataclass(value):
        return value
    return {
        own.name: changed_settings(getattr(value, own.name), *kinds)
        for own in (declared(value, *kinds) if kinds else fields(value))
        if (kinds and own.metadata["always"])
        or getattr(value, own.name) != (own.default if own.default_factory is MISSING else own.default_factory())
    }
