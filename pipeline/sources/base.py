"""What a format's reader provides."""

from __future__ import annotations

import contextlib
import functools
import lzma
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from pipeline.config.input import InputConfig
from pipeline.config.names import find_column
from pipeline.errors import RowError
from pipeline.io import storage
from pipeline.media.containers import Opened
from pipeline.sources.roles import Roles, gather_evidence

SHARD_BYTES = 256 << 20
SHARD_ROWS = 100_000


class Damage(Exception):
    """The file is broken from here on, or is not of its format. What was read before it stands."""


READ_FAULTS = (Damage, OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, pa.ArrowException)


@dataclass(frozen=True)
class Blob:
    """Encoded media that lies in a file of its own, or in an archive."""

    name: str
    size: int
    read: Callable[[], bytes]
    remote: bool = False
    uri: str | None = None  # if it is a file of its own


@dataclass(slots=True)
class Record:
    source: str
    row: int  # within the source
    place: int  # within the shard
    values: Mapping[str, Any]
    label: str  # how a person finds it, such as "line 7"
    error: RowError | None = None
    blobs: Mapping[str, Blob | str] | None = None  # media that is not in a column, for formats that have such


class Reader(ABC):
    """Reads one file, or the piece of it that `detail` describes."""

    def __init__(
        self, uri: str, source: str, detail: Mapping[str, Any], config: InputConfig, opened: Opened = ()
    ) -> None:
        self.uri = uri
        self.opened = opened
        self.source = source
        self.skipped: Counter[str] = Counter()  # members of an archive that are in no row, by suffix
        self.detail = detail
        self.config = config
        self.resources = contextlib.ExitStack()
        self.types: dict[str, pa.DataType] = {}  # of the columns whose type the format declares
        self.partitions = read_partitions(source)
        storage.set_http_timeout(config.http_timeout)

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *failure: object) -> None:
        self.resources.close()

    @abstractmethod
    def records(self, places: Sequence[int] | None = None) -> Generator[Record, None, None]:
        """Every row in order. Given rising `places`, only those rows, and only their media need be whole."""

    def split(self) -> list[dict[str, int]]:
        """A `detail` for each piece of a large file, or none if it is best read whole."""
        return []

    @property
    def folder(self) -> str:
        """Where relative paths start."""
        return storage.redact(self.uri).rpartition("/")[0] if storage.is_web(self.uri) else parent(self.uri)

    @functools.cached_property
    def roles(self) -> Roles:
        return Roles(self.config.media, self.find_evidence() if self.config.media is None else {})

    def find_evidence(self) -> dict[str, str]:
        with contextlib.closing(self.records()) as records:
            return gather_evidence((record.values for record in intact(records)), self.opened)

    def column_names(self, needed: Collection[str]) -> Collection[str]:
        """Column names, from as many rows as it takes to find those needed."""
        names: dict[str, None] = {}
        with contextlib.closing(self.records()) as records:
            for record in intact(records):
                names.update(dict.fromkeys([*record.values, *(record.blobs or ())]))
                if all(find_column(name, names) for name in needed):
                    break
        return names

    def empty_columns(self) -> pa.Table | None:
        """The declared columns, with no rows."""
        return None

    def make_record(self, row: int, values: dict[str, Any] | RowError, label: str) -> Record:
        error, values = (values, {}) if isinstance(values, RowError) else (None, values)
        for name, value in self.partitions.items():
            values.setdefault(name, value)
        return Record(self.source, row, row, values, label, error)


def read_partitions(source: str) -> dict[str, str | None]:
    """Hive's `name=value` folders, as text."""
    folders = (folder.partition("=") for folder in source.split("/")[:-1])
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, equals, value in folders
        if key and equals
    }


def parent(uri: str) -> str:
    return uri.rpartition("/")[0] or "/"


def intact(records: Iterable[Record]) -> Generator[Record, None, None]:
    """Good rows, as far as they can be read. The scan reports the rest."""
    with until_damage():
        yield from (record for record in records if record.error is None)


@contextlib.contextmanager
def until_damage() -> Generator[None, None, None]:
    """Damage ends the block quietly. A failure of the storage is still raised."""
    try:
        yield
    except READ_FAULTS as error:
        if not is_damage(error):
            raise


def is_damage(error: Exception) -> bool:
    """Whether one of READ_FAULTS lies in the data, and not in the storage or the machine."""
    if isinstance(error, storage.StorageError | FileNotFoundError | IsADirectoryError | MemoryError):
        return False
    return getattr(error, "errno", None) is None  # decompressors and Arrow report bad data as OSError too
