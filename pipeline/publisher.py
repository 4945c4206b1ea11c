"""Step 4, on the driver: which output files to write or remove, and the records that say so."""

import json
from collections.abc import Collection

from pipeline import output, storage
from pipeline.planner import Planner
from pipeline.runtime import dataflow
from pipeline.stages.assemble import Assembler, Part
from pipeline.state.lease import Claim
from pipeline.state.manifest import Entry
from pipeline.summary import Summary


class Publisher:
    def __init__(self, planner: Planner, claim: Claim) -> None:
        self._planner, self._claim = planner, claim
        self._state = planner.state

    def save_manifest(self) -> None:
        self._claim.verify()
        self._planner.manifest.save(self._state)

    def outdated(self, retried: Collection[str] = ()) -> list[Entry]:
        """The indexed shards whose file is missing or outdated, as when a new shard adds a column."""
        entries = self._planner.entries
        layouts = output.layouts(entries, output.unified_columns(entries))
        return [
            entry
            for entry in entries
            if not entry.published
            or entry.published.layout != layouts[entry.shard.name]
            or (entry.shard.name in retried and not self._planner.is_done(entry))
        ]

    def publish(self, entries: list[Entry]) -> list[Entry]:
        """Write these shards' files. Returns the shards that still lack answers."""
        planner = self._planner
        columns = output.unified_columns(planner.entries)
        layouts = output.layouts(entries, columns)
        parts = []
        for entry in entries:
            assert entry.indexed
            name, before = entry.shard.name, entry.published
            parts.append(Part(output.part_name(name), entry.indexed, layouts[name], before.digest if before else None))
            entry.published = None  # until its task reports, the file may be either version
        self.save_manifest()
        self._begin_changes()

        partitions = planner.partitions([part.indexed for part in parts])
        assembler = Assembler(
            self._state, output.OutputFormat(columns, planner.manifest.settings), parts, self._claim, partitions
        )
        steps = [("bucket", assembler.find_answers), ("shard", assembler.publish)]
        with planner.progress.stage("assemble", len(parts), "files") as stage:
            for position, published in dataflow.exchange(range(len(parts)), assembler.read, steps, partitions):
                entries[position].published = published
                stage.advance(published is not None)
        self.save_manifest()
        for entry in entries:
            if planner.is_done(entry):
                storage.remove_tree(self._state.staging(planner.recipe.scan_id(entry.shard)))
        return [entry for entry in entries if not entry.published]

    def finish(self, summary: Summary) -> None:
        """Remove what the input no longer holds, then write the summary and, last, the success marker."""
        if summary.failure or self._orphans():
            self._begin_changes()
        self.save_manifest()
        self._write(output.SUMMARY, json.dumps(summary.as_dict(), indent=2).encode() + b"\n")
        if not summary.failure:
            self._write(output.SUCCESS, b"")

    def _write(self, name: str, data: bytes) -> None:
        self._claim.verify()
        storage.write_bytes(storage.join(self._state.output, name), data)

    def _orphans(self) -> set[str]:
        """The files of shards that have left the input."""
        return self._planner.files - set(map(output.part_name, self._planner.manifest.entries))

    def _begin_changes(self) -> None:
        """Orphans go before new files come: a shard that was renamed would otherwise show twice."""
        orphans = self._orphans()
        self._claim.verify()
        storage.remove([storage.join(self._state.output, output.SUCCESS)])
        storage.remove([storage.join(self._state.output, name) for name in orphans])
        self._planner.files -= orphans
