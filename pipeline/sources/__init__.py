"""Input formats. `discover` finds an input's shards, and each format's reader gives their rows."""

from pipeline.sources.columns import conform_columns, unify_columns
from pipeline.sources.discovery import discover

__all__ = ["conform_columns", "discover", "unify_columns"]
