"""Setting aside state files that cannot be read. A run then makes again whatever it finds missing."""

from collections.abc import Callable
from typing import TypeVar

from pipeline.io import storage, tables
from pipeline.state.folder import SUFFIX, StateFolder

Result = TypeVar("Result")

_RETRIES = 8


def retry_after_damage(state: StateFolder, say: Callable[[str], None], attempt: Callable[[], Result]) -> Result:
    """Checking every file first would slow each start, so an attempt that meets a damaged one starts again."""
    for _ in range(_RETRIES):
        try:
            return attempt()
        except tables.DamagedFile as damage:
            _set_aside_damaged(state, damage.uri, say)
    return attempt()


def _set_aside_damaged(state: StateFolder, found: str, say: Callable[[str], None]) -> None:
    """`found` has failed a read. Whatever harmed it may have cut others short, so every file's footer is read."""
    folders = (state.root, state.path("index"), state.answers)
    files = [storage.join(folder, name) for folder in folders for name in storage.list_names(folder)]

    def set_aside(uri: str) -> str | None:
        try:
            with tables.open_parquet(uri) as parquet:
                if uri == found:
                    parquet.read()
        except FileNotFoundError:
            pass
        except tables.DamagedFile:
            kept = state.path("damaged", uri.rpartition("/")[2])
            storage.write_bytes(kept, storage.read_bytes(uri))
            storage.remove([uri])
            return uri
        return None

    for uri in filter(None, tables.in_threads(set_aside, [uri for uri in files if uri.endswith(SUFFIX)])):
        say(storage.redact(f"{uri} is damaged. It is now in {state.path('damaged')}, and what it held is redone."))
