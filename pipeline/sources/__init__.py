"""Reading input, in three steps. The modules beside these folders are shared by them.

discovery/  finds the files, and cuts them into shards (lakes/ does so for Delta, Iceberg and Lance tables)
formats/    reads a shard's records, with one file for each format
rows/       turns a record into what it asks: its media, conversation and settings
"""

from pipeline.sources.columns import conform_columns, unify_columns
from pipeline.sources.discovery import discover

__all__ = ["conform_columns", "discover", "unify_columns"]
