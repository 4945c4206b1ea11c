"""Decide which output files to write or remove, and keep the manifest, summary and success marker in step."""

from collections.abc import Collection

import pyarrow as pa

from pipeline.driver.new_rows import NewRows
from pipeline.driver.planner import Planner
from pipeline.driver.recorder import END_MARKERS, Recorder, encoded
from pipeline.driver.summary import Summary
from pipeline.errors import MmpipeError
from pipeline.io import storage
from pipeline.runners import dataflow
from pipeline.stages import output
from pipeline.stages.assemble import Assembler, Part
from pipeline.state.lease import Claim
from pipeline.state.manifest import Entry


class Publisher:
    def __init__(self, planner: Planner, claim: Claim, recorder: Recorder) -> None:
        self._planner, self._claim, self._recorder = planner, claim, recorder
        self.new_rows = NewRows(planner, recorder)
        self._state, self._removals = planner.state, planner.removals
        self._columns: pa.Schema | None = None  # that the files at rest are known to have
        self._ready: set[str] = set()  # shards that have all their answers, but wait because they would lose rows

    def save_manifest(self) -> None:
        self._claim.verify()
        self._removals.manifest_to_save().save(self._state)

    def outdated(self, retried: Collection[str] = ()) -> list[Entry]:
        """The indexed shards whose file is missing or outdated, as when a new shard adds a column."""
        planner, columns = self._planner, self._planner.columns
        if self._columns is None or columns != self._columns:
            self._columns, entries = columns, planner.entries
            layouts = output.layouts(entries, columns)
            written = ((entry.shard.name, entry.published) for entry in entries)
            planner.agenda.add(name for name, file in written if file and file.layout != layouts[name])
        entries = planner.readable(planner.agenda.entries)
        layouts = output.layouts(entries, columns)
        held = self._removals.held()
        return [
            entry
            for entry in entries
            if entry.shard.name not in self._ready or self._removals.origin_of(entry.shard) not in held
            if not entry.published
            or entry.published.layout != layouts[entry.shard.name]
            or (entry.shard.name in retried and not self._planner.is_done(entry))
        ]

    def publish(self, entries: list[Entry]) -> list[Entry]:
        """Write these shards' files, except those that would lose rows. Returns the shards that lack answers."""
        planner, held = self._planner, self._removals.held()
        entries = [entry for entry in entries if entry.shard.name not in planner.unreadable]
        if not entries:
            return []
        columns = planner.columns
        layouts = output.layouts(entries, columns)
        parts = []
        for entry in entries:
            assert entry.indexed
            name, digest = entry.shard.name, entry.published.digest if entry.published else None
            parts.append(
                Part(
                    output.part_name(name),
                    entry.indexed,
                    layouts[name],
                    digest,
                    held=self._removals.origin_of(entry.shard) in held,
                    replaces=bool(digest) or output.part_name(name) in planner.files,
                )
            )
            self._ready.discard(name)
            if not parts[-1].held:
                entry.published = None  # until its task reports, the file may be either version
        self.save_manifest()
        self._begin_changes()

        partitions = planner.partitions([part.indexed for part in parts])
        assembler = Assembler(
            self._state, output.OutputFormat(columns, planner.manifest.settings), parts, self._claim, partitions
        )
        steps = [("bucket", assembler.find_answers), ("shard", assembler.publish)]
        with planner.progress.stage("assemble", len(parts), "files") as stage:
            for position, published, news in dataflow.exchange(range(len(parts)), assembler.read, steps, partitions):
                if not parts[position].held:
                    entries[position].published = published
                elif published:
                    self._ready.add(entries[position].shard.name)
                if news.rows:
                    self.new_rows.add(entries[position], news)
                stage.advance(published is not None)
        self.save_manifest()
        self._recorder.save()
        lacking = []
        for entry, part in zip(entries, parts, strict=True):
            if not (entry.shard.name in self._ready if part.held else entry.published):
                lacking.append(entry)
            elif not part.held and planner.is_done(entry):
                storage.remove_tree(self._state.staging(planner.resolved.scan_id(entry.shard)))
        return lacking

    def stop(self, summary: Summary, cap: str) -> None:
        """Write the files that have all their answers. If that is every file, the cap has stopped nothing."""
        planner, entries = self._planner, self._planner.agenda.entries
        unread = not all(entry.indexed or entry.shard.name in planner.unreadable for entry in entries)
        retried = {entry.shard.name for entry in entries if not planner.is_done(entry)}
        self.publish(self.outdated(retried))
        if unread or self.outdated(retried):
            summary.stopped = f"It reached {cap}; run it again to go on."

    def remove_rows(self, summary: Summary) -> None:
        """Write the files that lose rows, once all else has succeeded. `finish` deletes those that lose all."""
        self.new_rows.judge()
        lost = self._removals.losses().total()
        if (summary.failure or summary.stopped) and not self._removals.are_allowed:
            if lost:
                self._planner.progress.say(f"{lost:,} row(s) have left the input, but stay until a run succeeds.")
            return
        summary.rows_removed = lost
        self._removals.allow()
        if self.publish([entry for entry in self._planner.agenda.entries if entry.shard.name in self._ready]):
            raise MmpipeError("Answers vanished from the state while the run used them; run again.")
        self.new_rows.judge()

    def finish(self, summary: Summary) -> None:
        """Remove what the input no longer holds, then write the summary and, last, the success marker."""
        succeeded = not (summary.failure or summary.stopped)
        if not succeeded or self._removals.removable(self._planner.files):
            self._begin_changes()
        self.save_manifest()
        self._recorder.save()
        self._write(output.SUMMARY, encoded(summary))
        self._recorder.end()
        if succeeded:
            self._write(output.SUCCESS, b"")

    def _write(self, name: str, data: bytes) -> None:
        self._claim.verify()
        storage.write_bytes(storage.join(self._state.output, name), data)

    def _begin_changes(self) -> None:
        """A file that was cut into other shards loses its old parts first, or its rows would show twice."""
        removable = self._removals.removable(self._planner.files)
        self._claim.verify()
        storage.remove([storage.join(self._state.output, name) for name in (*END_MARKERS, *removable)])
        for name in removable:
            del self._planner.files[name]
