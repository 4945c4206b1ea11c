"""Which published rows have left the input, and whether the output may lose them.

Rows are counted by source, which is a file or a bundle of small files, and not by shard, because a large file that
changes is cut into different shards.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from pipeline.driver.agenda import Agenda
from pipeline.errors import ConfigError
from pipeline.records import Shard
from pipeline.sources.discovery import origins, source_of
from pipeline.stages import output
from pipeline.state.manifest import Entry, Manifest


class Removals:
    """`manifest`, `agenda` and `unreadable` are the planner's, and change as the run goes on."""

    def __init__(
        self,
        stored: Manifest,
        files: Mapping[str, output.File],
        manifest: Manifest,
        agenda: Agenda,
        unreadable: Collection[str],
        max_removed: float | None,  # None allows any removal, at once
    ) -> None:
        self._manifest, self._agenda, self._unreadable, self._max_removed = manifest, agenda, unreadable, max_removed
        self.origin_of = origins(entry.shard for entry in manifest.entries.values())
        self._files = dict(files)
        self._shards = {
            output.part_name(name): entry.shard for name, entry in (manifest.entries | stored.entries).items()
        }
        self._orphans = files.keys() - map(output.part_name, manifest.entries)
        self._names_in = _grouped(manifest.entries, lambda name: self.origin_of(manifest.entries[name].shard))
        self._files_of = _grouped(files, self._source)
        self._entries = dict(manifest.entries)  # a limit takes some out of the manifest

    def _source(self, file: str) -> str:
        return self.origin_of(self._shards[file]) if file in self._shards else file

    def _rows(self, file: str) -> int:
        rows = self._files[file].rows
        return _real_rows(rows, self._shards[file]) if file in self._shards else rows

    def _shortfall(self) -> Counter[str]:
        """By source, the published rows that it is not known to hold now. A shard at rest has what its file has."""
        sources = {self.origin_of(self._entries[name].shard) for name in self._agenda.names}
        short: Counter[str] = Counter()
        for source in sorted(self._files_of.keys() & sources.union(map(self._source, self._orphans))):
            short[source] = sum(map(self._rows, self._files_of[source]))
            for name in self._names_in.get(source, ()):
                if (entry := self._manifest.entries.get(name)) and entry.indexed and name not in self._unreadable:
                    short[source] -= _real_rows(entry.indexed.rows, entry.shard)
        return +short

    def losses(self) -> Counter[str]:
        """The shortfall of the sources that are gone, or have been read whole."""
        losses = self._shortfall()
        for entry in self._agenda.entries:
            indexed = entry.indexed
            if not indexed or entry.shard.name in self._unreadable or (indexed.damage and not self.are_allowed):
                del losses[self.origin_of(entry.shard)]
        return losses

    @property
    def are_allowed(self) -> bool:
        return self._max_removed is None

    def allow(self) -> None:
        self._max_removed = None

    def held(self) -> Collection[str]:
        """The sources whose files stay as they are until the rest of the run has succeeded."""
        return () if self.are_allowed else self._shortfall()

    def removable(self, files: Collection[str]) -> set[str]:
        """Of these output files, those that no shard writes any more, and that are not held."""
        held = self.held()
        left_out = (output.part_name(name) for name in self._agenda.names if name not in self._manifest.entries)
        return {name for name in self._orphans.union(left_out) if name in files and self._source(name) not in held}

    def manifest_to_save(self) -> Manifest:
        """A held file keeps its old record, by which the next run knows it if its input comes back."""
        held = [file for source in self.held() for file in self._files_of[source] if file in self._shards]
        kept = {self._shards[file].name: Entry(self._shards[file], None, self._files[file].published) for file in held}
        unread = {
            entry.shard.name: Entry(entry.shard)
            for entry in self._agenda.entries
            if entry.shard.name in self._unreadable and not entry.published
        }
        return replace(self._manifest, entries=self._manifest.entries | unread | kept)

    def refuse_accidents(self) -> None:
        if self._max_removed is None or not (losses := self.losses()):
            return
        lost, total = losses.total(), sum(map(self._rows, self._files))
        removal = f"This run would remove {lost:,} of the output's {total:,} rows"
        before = _formats([shard for file, shard in self._shards.items() if file in self._files])
        now = _formats([entry.shard for entry in self._manifest.entries.values()])
        if before - now and now - before:
            added = next(entry.shard for entry in self._manifest.entries.values() if _formats([entry.shard]) - before)
            raise ConfigError(
                f"{removal}, because the input was read as {', '.join(sorted(before))} and now looks like "
                f"{', '.join(sorted(now))} ({source_of(added)}): set input.format or input.exclude to read it as "
                "before, or pass --update if the change is meant."
            )
        if lost > self._max_removed * total:
            names = ", ".join(name for name, _ in losses.most_common(3)) + (" and others" if len(losses) > 3 else "")
            raise ConfigError(
                f"{removal} (from {names}), which is more than output.max_removed ({self._max_removed:g}) allows: "
                "check that the input is whole, and set output.max_removed to 1 if the removal is meant."
            )


def _grouped(names: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return groups


def _real_rows(rows: int, shard: Shard) -> int:
    """A shard's rows, without the error rows for pictures that a folder's metadata lists but that are missing."""
    return max(0, rows - sum(len(member.get("strays", ())) for member in shard.detail.get("members", ())))


def _formats(shards: Sequence[Shard]) -> set[str]:
    bundled = {member["format"] for shard in shards if shard.format == "bundle" for member in shard.detail["members"]}
    return bundled | {shard.format for shard in shards} - {"bundle"}
