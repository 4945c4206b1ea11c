"""The shards that a run may change. The others are at rest, and a wave's steps do not pass over them."""

from collections.abc import Callable, Collection, Hashable, Iterable

from pipeline.state.manifest import Entry, Manifest


class Agenda:
    """Whoever is about to change a shard, or finds it outdated, adds it."""

    def __init__(self, manifest: Manifest, is_at_rest: Callable[[Entry], bool]) -> None:
        self._manifest = manifest
        self._names: set[str] = set()
        self._typical: list[Entry] | None = None
        self.add(name for name, entry in manifest.entries.items() if not is_at_rest(entry))

    @property
    def names(self) -> Collection[str]:
        """Some may since have left the manifest."""
        return self._names

    def add(self, names: Iterable[str]) -> None:
        if fresh := set(names) - self._names:
            self._names |= fresh
            self._typical = None

    @property
    def entries(self) -> list[Entry]:
        return [entry for entry in self.typical if entry.shard.name in self._names]

    @property
    def typical(self) -> list[Entry]:
        """In input order, its own shards and the first of each kind at rest. They have the columns that all have."""
        if self._typical is None:
            firsts: dict[Hashable, Entry] = {}
            for name, entry in self._manifest.entries.items():
                firsts.setdefault(name if name in self._names else kind_of(entry), entry)
            self._typical = list(firsts.values())
        return [entry for entry in self._typical if entry.shard.name in self._manifest.entries]


def kind_of(entry: Entry) -> Hashable:
    if not (indexed := entry.indexed):
        return None
    return entry.shard.format, indexed.columns, indexed.rows_read > 0, indexed.media_refs > 0, indexed.has_prompts
