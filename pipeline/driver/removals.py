"""Which published rows have left the input, and whether the output may lose them.

Rows are counted by source, which is a file or a bundle of small files, and not by shard, because a large file that
changes is cut into different shards.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from pipeline.errors import ConfigError
from pipeline.records import Shard
from pipeline.sources.discovery import origins, source_of
from pipeline.stages import output
from pipeline.state.manifest import Entry, Manifest


class Removals:
    """`manifest` and `unreadable` are the planner's, and change as the run goes on."""

    def __init__(
        self,
        stored: Manifest,
        files: Mapping[str, output.File],
        manifest: Manifest,
        unreadable: Collection[str],
        max_removed: float | None,  # None allows any removal, at once
    ) -> None:
        self._manifest, self._unreadable, self._max_removed = manifest, unreadable, max_removed
        self.origin_of = origins(entry.shard for entry in manifest.entries.values())
        known = {output.part_name(name): entry for name, entry in (manifest.entries | stored.entries).items()}
        self._published = [
            Entry(known[name].shard, None, file.published) for name, file in files.items() if name in known
        ]
        self._sources = {name: self.origin_of(known[name].shard) if name in known else name for name in files}
        self._before: Counter[str] = Counter()
        for name, file in files.items():
            self._before[self._sources[name]] += (
                _real_rows(file.rows, known[name].shard) if name in known else file.rows
            )

    def _shortfall(self) -> Counter[str]:
        """By source, the published rows that it is not known to hold now."""
        now: Counter[str] = Counter()
        for name, entry in self._manifest.entries.items():
            if entry.indexed and name not in self._unreadable:
                now[self.origin_of(entry.shard)] += _real_rows(entry.indexed.rows, entry.shard)
        return self._before - now

    def losses(self) -> Counter[str]:
        """The shortfall of the sources that are gone, or have been read whole."""
        losses = self._shortfall()
        for name, entry in self._manifest.entries.items():
            if not entry.indexed or name in self._unreadable or (entry.indexed.damage and not self.are_allowed):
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

    def removable(self, files: Iterable[str]) -> set[str]:
        """Of these output files, those that no shard writes any more, and that are not held."""
        held = self.held()
        orphans = set(files) - set(map(output.part_name, self._manifest.entries))
        return {name for name in orphans if self._sources[name] not in held}

    def manifest_to_save(self) -> Manifest:
        """A held file keeps its old record, by which the next run knows it if its input comes back."""
        held = self.held()
        kept = {entry.shard.name: entry for entry in self._published if self.origin_of(entry.shard) in held}
        unread = {
            name: Entry(entry.shard)
            for name, entry in self._manifest.entries.items()
            if name in self._unreadable and not entry.published
        }
        return replace(self._manifest, entries=self._manifest.entries | unread | kept)

    def refuse_accidents(self) -> None:
        if self._max_removed is None or not (losses := self.losses()):
            return
        lost, total = losses.total(), self._before.total()
        removal = f"This run would remove {lost:,} of the output's {total:,} rows"
        before = _formats([entry.shard for entry in self._published])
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


def _real_rows(rows: int, shard: Shard) -> int:
    """A shard's rows, without the error rows for pictures that a folder's metadata lists but that are missing."""
    return max(0, rows - sum(len(member.get("strays", ())) for member in shard.detail.get("members", ())))


def _formats(shards: Sequence[Shard]) -> set[str]:
    bundled = {member["format"] for shard in shards if shard.format == "bundle" for member in shard.detail["members"]}
    return bundled | {shard.format for shard in shards} - {"bundle"}
