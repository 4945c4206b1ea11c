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
        ("look", pa.binary()),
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

# One row for each row of a shard and each sample of each task: all rows for the first, then the next.
REQUESTS = pa.schema(
    [
        ("task", pa.string()),
        ("key", pa.string()),  # null when the request has an error
        ("question", pa.string()),  # hash of all that the key covers but the row's media
        ("place", pa.int64()),  # null when the key is another row's, which is the one to read
        ("media", pa.list_(MEDIA)),
        ("media_set", pa.string()),  # hash of the media keys; a text-only request has its own key here
        ("tokens", pa.large_list(pa.int32())),  # with one SLOT for each of `media`
        ("sampling", pa.string()),  # JSON: a Sampling
        ("prompt_tokens", pa.int32()),  # with media laid out
        ("max_tokens", pa.int32()),
        ("error", ERROR),
        ("transform", pa.list_(pa.float64())),  # with `coordinates`: from the answer's units to this row's pixels
    ]
)

ANSWERS = pa.schema(
    [
        ("key", pa.string()),
        ("text", pa.large_string()),
        ("finish_reason", pa.string()),
        ("prompt_tokens", pa.int32()),
        ("completion_tokens", pa.int32()),
        # One for each choice. With `confidence`, one for each value in the JSON, or a text's mean and lowest.
        ("probabilities", pa.list_(pa.float64())),
        ("reasoning", pa.large_string()),
        ("vectors", pa.large_list(pa.large_list(pa.float32()))),  # an embedding, or hidden states layer by layer
        ("error", ERROR),
        ("run", pa.string()),
        ("time", pa.float64()),  # seconds since the epoch
    ]
)

# One row for each row of a shard, in a job that marks copies. Both are null for a row that could not be read.
MARKS = pa.schema([("representative", pa.string()), ("copies", pa.int64())])


def user_columns(rows: pa.Table) -> pa.Table:
    """The user's part of a scanned table, under its own names."""
    names = [name for name in rows.schema.names if name.startswith(USER_PREFIX)]
    if not names:
        return rows.select([])  # the calls below forget how many rows a table without columns has
    columns = rows.select(names).rename_columns([name.removeprefix(USER_PREFIX) for name in names])
    return columns.replace_schema_metadata()
