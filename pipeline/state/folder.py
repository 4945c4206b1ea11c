"""Where run state lies, and its format version. docs/state.md describes the files."""

import json
from dataclasses import dataclass

from pipeline import storage
from pipeline.errors import ConfigError
from pipeline.keys import hash_values

FORMAT_VERSION = 1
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
            try:
                version = json.loads(storage.read_bytes(storage.join(root, "format.json")))["version"]
            except (FileNotFoundError, NotADirectoryError):
                continue
            if version > FORMAT_VERSION:
                raise ConfigError(
                    f"The state in {root} has format version {version} and this mmpipe reads up to "
                    f"{FORMAT_VERSION}: upgrade mmpipe."
                )

    def create(self) -> None:
        """Mark the folders as ours, which also shows that they can be written."""
        marker = json.dumps({"version": FORMAT_VERSION}).encode()
        for setting, root in (("output.uri", self.root), ("output.state", self.answers_root)):
            try:
                storage.write_bytes(storage.join(root, "format.json"), marker)
            except OSError as error:
                place = root.removesuffix(STATE_FOLDER)
                raise ConfigError(f"{setting} {place} cannot be written: {error.strerror or error}.") from None
        if self.shared:
            record = json.dumps({"output": self.output}).encode()
            storage.write_bytes(storage.join(self.shared, "outputs", f"{hash_values(self.output)}.json"), record)

    def sharers(self) -> list["StateFolder"]:
        """The outputs that have named this one's answers as their output.state."""
        folder = storage.join(self.answers_root, "outputs")
        records = (storage.read_bytes(storage.join(folder, name)) for name in storage.list_names(folder))
        others = {json.loads(record)["output"] for record in records} - {self.output}
        return [StateFolder(output, self.answers_root) for output in sorted(others)]
