"""Where run state lies, and its format version."""

import errno
import json
from dataclasses import dataclass

from pipeline.errors import ConfigError, MmpipeError
from pipeline.io import storage
from pipeline.io.keys import hash_values

FORMAT_VERSION = 3
_ANSWERS_VERSION = 1  # the last to change the answers, which is all that a shared folder holds
STATE_FOLDER = "_state"

# State files are Parquet under another suffix: DuckDB reads every `.parquet` below a folder as its data.
SUFFIX = ".pq"


@dataclass(frozen=True)
class StateFolder:
    output: str
    shared: str | None = None  # a folder that holds the answers instead

    @property
    def root(self) -> str:
        return storage.join(self.output, STATE_FOLDER)

    @property
    def answers_root(self) -> str:
        return self.shared or self.root

    @property
    def answers(self) -> str:
        return storage.join(self.answers_root, "answers")

    def path(self, *parts: str) -> str:
        return storage.join(self.root, *parts)

    def index_file(self, name: str) -> str:
        return self.path("index", name + SUFFIX)

    def staging(self, scan_id: str) -> str:
        return self.path("staging", scan_id)

    def check_format(self) -> None:
        for root in {self.root, self.answers_root}:
            if (version := _version(root)) > FORMAT_VERSION:
                raise ConfigError(
                    f"The state in {root} has format version {version} and this mmpipe reads up to "
                    f"{FORMAT_VERSION}: upgrade mmpipe."
                )

    def create(self) -> None:
        """Mark the folders as ours, which also shows that they can be written."""
        marks = [("output.uri", self.root, FORMAT_VERSION)]
        marks += [("output.state", self.shared, _ANSWERS_VERSION)] if self.shared else []
        for setting, root, version in marks:
            try:
                marker = json.dumps({"version": max(version, _version(root))}).encode()
                storage.write_bytes(storage.join(root, "format.json"), marker)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT) or storage.is_outage(error):
                    raise  # no fault of the setting
                place = root.removesuffix(STATE_FOLDER)
                raise ConfigError(f"{setting} {place} cannot be written: {error.strerror or error}.") from None
        if self.shared:
            record = json.dumps({"output": self.output}).encode()
            storage.write_bytes(storage.join(self.shared, "outputs", f"{hash_values(self.output)}.json"), record)

    def sharers(self) -> dict["StateFolder", str]:
        """The other outputs that have named this one's answers as their output.state, and the record of each."""
        folder = storage.join(self.answers_root, "outputs")
        found = {}
        for record in (storage.join(folder, name) for name in storage.list_names(folder)):
            try:
                output = json.loads(storage.read_bytes(record))["output"]
            except ValueError:
                raise MmpipeError(f"{record} is damaged: run every job that shares these answers again.") from None
            if output != self.output:
                found[StateFolder(output, self.answers_root)] = record
        return found


def _version(root: str) -> int:
    """0 if the marker is missing or damaged. The next run writes it again."""
    try:
        return json.loads(storage.read_bytes(storage.join(root, "format.json")))["version"]
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return 0
