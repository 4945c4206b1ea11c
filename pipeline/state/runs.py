"""The output's history: one small file for each run, which only that run writes."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from pipeline.io import storage, tables
from pipeline.state.folder import StateFolder

# A run that is killed leaves "running", and its reader finds out.
Outcome = Literal["running", "finished", "stopped", "failed", "refused", "interrupted", "killed"]


@dataclass
class RunRecord:
    id: str
    started: str  # ISO 8601, in UTC
    model: str | None
    outcome: Outcome = "running"
    reason: str | None = None
    ended: str | None = None
    rows_new: int = 0
    rows_new_failed: int = 0
    rows_removed: int = 0
    requests_generated: int = 0
    gpu_hours: float = 0.0
    cost: float | None = None
    failed_row_ids: list[str] = field(default_factory=list)  # the first of them

    def uri(self, state: StateFolder, suffix: str = ".json") -> str:
        """Names sort by time."""
        return state.path("runs", f"{''.join(filter(str.isdigit, self.started))[:17]}-{self.id}{suffix}")

    def save(self, state: StateFolder) -> None:
        storage.write_bytes(self.uri(state), json.dumps(vars(self)).encode())


def read_runs(state: StateFolder, count: int | None) -> list[RunRecord]:
    """The last runs, newest first. A damaged record is left out."""

    def read(name: str) -> RunRecord | None:
        with suppress(FileNotFoundError, ValueError, TypeError):
            return RunRecord(**json.loads(storage.read_bytes(state.path("runs", name))))
        return None

    names = [name for name in reversed(storage.list_names(state.path("runs"))) if name.endswith(".json")]
    return list(filter(None, tables.in_threads(read, names[:count])))
