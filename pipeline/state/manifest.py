"""The output's record of its shards: what was indexed, what was published, and under which settings."""

import base64
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import pyarrow as pa

from pipeline.errors import ConfigError
from pipeline.io import storage
from pipeline.io.collector import collector_paused
from pipeline.io.keys import hash_values
from pipeline.records import Shard
from pipeline.state.folder import STATE_FOLDER, StateFolder
from pipeline.state.manifest_files import ManifestFiles

_hash_once = lru_cache(1 << 20)(hash_values)


@dataclass(frozen=True)
class Indexed:
    """The outcome of indexing one shard."""

    scan_id: str  # names the table of its rows
    requests_id: str  # names the table of its requests
    digest: str  # of both tables' contents
    columns: str  # the user's columns, as a serialised Arrow schema in base64
    rows: int
    rows_seen: int  # before sampling and filtering
    rows_read: int  # without an error of their own; a task may still fail on them
    rows_failed: int
    media_refs: int
    requests: int
    has_prompts: bool
    damage: str | None
    retry: bool  # some rows could not be read for a temporary reason
    marks_id: str | None = None  # names the table of its rows' clusters, in a job that marks copies
    reuse_id: str | None = None  # names its requests again, with the keys that near copies borrow
    marked_with: str | None = None  # hash of all the shards that those two were made from
    links_id: str | None = None  # names the table of the files that its rows point at
    downloads: int = 0  # media from the web, which has no version to check
    skipped: dict[str, int] = field(default_factory=dict)  # members of an archive that are in no row, by suffix
    prompt_rules: int = 0  # the version of the rules that its prompts were written by
    followed_id: str | None = None  # names its requests again, with those that were made from answers
    waiting: int = 0  # requests that depend on answers which have yet to come
    tasks: dict[str, dict[str, int]] = field(default_factory=dict)  # by task: skipped, retried, cheap and escalated

    @property
    def asked_id(self) -> str:
        return self.followed_id or self.reuse_id or self.requests_id

    @property
    def asked_digest(self) -> str:
        more = [part for part in (self.reuse_id, self.prompt_rules, self.followed_id) if part]
        return _hash_once(self.digest, *more) if more else self.digest

    @property
    def table_ids(self) -> list[str]:
        derived = (self.marks_id, self.reuse_id, self.followed_id, self.links_id)
        return [self.scan_id, self.requests_id, *filter(None, derived)]


@dataclass(frozen=True)
class Published:
    """The output file of one shard."""

    layout: str  # hash of the index, settings and columns that it was written from
    digest: str  # of the file's bytes
    rows_failed: int
    retry: bool  # it holds temporary failures
    # Format version 1 did not record these three.
    rows: int = 0
    size: int | None = None  # bytes
    scan_id: str | None = None  # of the rows that it was written from


@dataclass
class Entry:
    shard: Shard
    indexed: Indexed | None = None
    published: Published | None = None


def encode_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def decode_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


@dataclass
class Manifest:
    settings: dict[str, Any] = field(default_factory=dict)
    answers: str | None = None  # output.state
    source: dict[str, Any] = field(default_factory=dict)  # the job's sections that say how to read its input
    entries: dict[str, Entry] = field(default_factory=dict)  # by shard name, in input order
    files: ManifestFiles = field(default_factory=ManifestFiles, compare=False, repr=False)

    @classmethod
    @collector_paused()
    def load(cls, state: StateFolder) -> "Manifest":
        state.check_format()
        files = ManifestFiles()
        note, rows = files.read(state, (Shard, Indexed, Published))
        return cls(**note, entries={row[0].name: Entry(*row) for row in rows}, files=files)

    @collector_paused()
    def save(self, state: StateFolder) -> None:
        note = {"settings": self.settings, "answers": self.answers, "source": self.source}
        rows = [(entry.shard, entry.indexed, entry.published) for entry in self.entries.values()]
        self.files.write(state, note, rows, _fields)


def open_output(uri: str) -> tuple[StateFolder, Manifest]:
    """The state of an output that a run has begun."""
    state = StateFolder(storage.absolute(uri))
    if not storage.list_names(state.root):
        raise ConfigError(f"{state.output} is not an mmpipe output: it has no {STATE_FOLDER} folder.")
    manifest = Manifest.load(state)
    state = StateFolder(state.output, manifest.answers)
    state.check_format()
    return state, manifest


def _fields(record: Shard | Indexed | Published | None) -> dict[str, Any] | None:
    if isinstance(record, Shard):
        return vars(record) | {"uri": storage.redact(record.uri)}
    return vars(record) if record else None
