"""Arrow schemas of the tables that stages store and exchange. docs/state.md describes the stored ones."""

import pyarrow as pa

ERROR = pa.struct([("code", pa.string()), ("message", pa.string()), ("transient", pa.bool_())])

MEDIA = pa.struct(
    [
        ("key", pa.string()),
        ("kind", pa.string()),
        ("width", pa.int64()),
        ("height", pa.int64()),
        ("digest", pa.string()),
        ("staged", pa.string()),
    ]
)

# A scanned shard has these columns, then the user's own, each named with this prefix.
USER_PREFIX = "input."
ROWS = pa.schema(
    [
        ("row_id", pa.string()),
        ("source", pa.string()),
        ("source_row", pa.int64()),
        ("place", pa.int64()),  # rises through the shard; its reader finds the row again by it
        ("media", pa.list_(MEDIA)),  # empty when the row has an error
        ("messages", pa.large_string()),  # JSON: the conversation or prompt that the data holds, if any
        ("sampling", pa.string()),  # JSON: Sampling fields that the row sets for itself, if any
        ("error", ERROR),
    ]
)
