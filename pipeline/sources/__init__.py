"""Input formats. `discover` finds an input's shards, and each format's reader gives their rows."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.config.names import find_column
    from pipeline.sources.columns import conform_columns, unify_columns
    from pipeline.sources.discovery import discover

__all__ = ["conform_columns", "discover", "find_column", "unify_columns"]

# Loaded on first use, so that reading a job's settings does not import Arrow.
_MODULES = {
    "conform_columns": "columns",
    "discover": "discovery",
    "find_column": "names",
    "unify_columns": "columns",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
