"""The names of Hugging Face class labels. A file lists them in its schema, and its column holds numbers."""

import contextlib
import json

import pyarrow as pa

LABELS = b"mmpipe.labels"  # in a field's metadata: the column's entry in the file's features, as JSON


def note_labels(table: pa.Table) -> pa.Table:
    """The table, with a note on each column for which its file names class labels."""
    features = {}
    with contextlib.suppress(ValueError, LookupError, TypeError):
        features = dict(json.loads((table.schema.metadata or {})[b"huggingface"])["info"]["features"])
    for at, field in enumerate(table.schema):
        if '"ClassLabel"' in (note := json.dumps(features.get(field.name))):
            table = table.set_column(at, field.with_metadata({**(field.metadata or {}), LABELS: note}), table[at])
    return table


def with_agreed_labels(schema: pa.Schema, parts: list[pa.Schema]) -> pa.Schema:
    """The schema of several files, with each note that those which have the column agree on."""
    if not any(LABELS in (field.metadata or {}) for field in parts[0]):
        return schema
    fields = []
    for field in schema:
        note, *others = {
            (part.field(field.name).metadata or {}).get(LABELS) for part in parts if field.name in part.names
        } or {None}
        fields.append(field.with_metadata({**(field.metadata or {}), LABELS: note}) if note and not others else field)
    return pa.schema(fields)
