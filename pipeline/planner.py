"""Steps 1 and 2, on CPUs: which shards need work, and which requests need a GPU."""

import uuid
from collections.abc import Iterator, Sequence
from itertools import islice

from pipeline import output, storage
from pipeline.errors import ConfigError, ShardError
from pipeline.keys import hash_values
from pipeline.progress import Progress, Stage
from pipeline.recipe import Recipe
from pipeline.records import Shard
from pipeline.runtime import dataflow
from pipeline.stages.group import UNDER_WAY, Grouper, Work
from pipeline.stages.index import Indexer
from pipeline.stages.marks import Marker
from pipeline.state.changes import refuse_changes, stored_settings, stored_source
from pipeline.state.folder import StateFolder
from pipeline.state.manifest import Entry, Indexed, Manifest
from pipeline.tasks.prompts import Prompter

_WAVE_GROWTH = 32  # waves grow up to this many times the first, since each one reads the stored answers' keys
_SHARDS_SEARCHED = 256  # for a column that a prompt names, before the job is refused
_NEAR_WEIGHT = 4  # a picture's bands are about as large as this many requests


class Planner:
    """Keeps the manifest for the input as it is now. Saving it is the caller's part."""

    def __init__(
        self,
        recipe: Recipe,
        state: StateFolder,
        stored: Manifest,
        shards: Sequence[Shard],
        progress: Progress,
    ) -> None:
        self.recipe, self.state, self.progress = recipe, state, progress
        self.run = uuid.uuid4().hex
        self.unreadable: dict[str, str] = {}  # shard name to reason
        self.files, foreign = output.list_files(state.output)
        if foreign and not stored.settings:
            raise ConfigError(
                f"The output {state.output} already holds {foreign[0]!r}, which mmpipe did not write: "
                "choose an empty folder."
            )
        self.manifest = Manifest(stored_settings(recipe), state.shared, stored_source(recipe.job))
        for shard in shards:
            entry = stored.entries.get(shard.name, Entry(shard))
            current = entry.indexed and entry.indexed.requests_id == recipe.requests_id(recipe.scan_id(shard))
            published = entry.published if output.part_name(shard.name) in self.files else None
            self.manifest.entries[shard.name] = Entry(shard, entry.indexed if current else None, published)
        if self.files and not recipe.job.run.update:
            refuse_changes(stored, self.manifest)

    @property
    def entries(self) -> list[Entry]:
        """The shards that are indexed and readable."""
        entries = self.manifest.entries.items()
        return [entry for name, entry in entries if entry.indexed and name not in self.unreadable]

    def is_done(self, entry: Entry) -> bool:
        if not (entry.indexed and entry.published):
            return False
        retry_all = self.recipe.job.run.retry_failed and entry.published.rows_failed
        return not (entry.indexed.retry or entry.published.retry or retry_all)

    def waves(self, first: int | None) -> Iterator[list[Entry]]:
        """Index the shards that need work, and yield them a wave at a time: `first` of them, then more. None is all."""
        if self.recipe.job.input.limit is not None:
            yield self._checked(self._index_first_rows(self.recipe.job.input.limit))
            return
        waiting = [entry for entry in self.manifest.entries.values() if not self.is_done(entry)]
        # A cluster of copies may reach into any shard.
        size = first = len(waiting) if first is None or self.recipe.job.marks_copies else first
        wave: list[Entry] = []
        while waiting:
            more, waiting = waiting[:size], waiting[size:]
            with self.progress.stage("index", len(more), "shards") as stage:
                self._index(more, stage)
            wave += more
            size = min(-(-3 * size // 2), _WAVE_GROWTH * first)
            try:
                readable = self._checked(wave)
            except ConfigError:
                if waiting and len(wave) < _SHARDS_SEARCHED:
                    continue
                raise
            wave = []
            yield readable

    @property
    def needs_marks(self) -> bool:
        if not self.recipe.job.marks_copies:
            return False
        version = self._version()
        return not all(entry.indexed and entry.indexed.marked_with == version for entry in self.entries)

    def mark(self) -> None:
        """Find the clusters of copies afresh, over the whole input."""
        entries, dedupe = self.entries, self.recipe.job.dedupe
        shards = [entry.indexed for entry in entries if entry.indexed]
        marker = Marker(self.state, dedupe, shards, self._version())
        rows = sum(indexed.rows for indexed in shards) * (_NEAR_WEIGHT if dedupe.near else 1)
        partitions = dataflow.partitions_for(rows, self.recipe.job.run.partition_rows)
        with self.progress.stage("group"):
            for position, indexed in dataflow.exchange(range(len(shards)), marker.read, marker.steps, partitions):
                entries[position].indexed = indexed

    def _version(self) -> str:
        return hash_values([entry.indexed.digest for entry in self.entries if entry.indexed])

    def group(
        self, entries: Sequence[Entry], folder: str | None, under_way: Sequence[Entry] = ()
    ) -> list[tuple[Shard, Work]]:
        """The work of these shards, less what is answered and what the shards `under_way` ask too."""
        asking = [(entry.shard, entry.indexed) for entry in entries if entry.indexed and entry.indexed.requests]
        if not asking:
            return []
        taken = [entry.indexed for entry in under_way if entry.indexed]
        partitions = self.partitions([indexed for _, indexed in asking] + taken)
        grouper = Grouper(self.recipe, self.state, self.run, partitions, folder)
        sources = [(position, indexed.asked_id) for position, (_, indexed) in enumerate(asking)]
        sources += [(UNDER_WAY, indexed.asked_id) for indexed in taken]
        steps = [("bucket", grouper.drop_answered), ("item", grouper.make_items), ("shard", grouper.gather)]
        with self.progress.stage("group"):
            work = list(dataflow.exchange(sources, grouper.read, steps, partitions))
        return [(asking[part.shard][0], part) for part in sorted(work, key=lambda part: part.shard)]

    def drop(self, name: str, reason: str) -> None:
        """Fail a shard that no longer matches its index. The next run indexes it afresh."""
        entry = self.manifest.entries[name]
        self.unreadable[name] = reason
        if entry.indexed:
            storage.remove([self.state.index_file(entry.indexed.scan_id)])
        entry.indexed = None

    def partitions(self, shards: Sequence[Indexed]) -> int:
        rows = sum(indexed.rows for indexed in shards) * self.recipe.answer_weight
        return dataflow.partitions_for(rows, self.recipe.job.run.partition_rows)

    def _index(self, entries: Sequence[Entry], stage: Stage, limit: int | None = None) -> None:
        indexer = Indexer(self.recipe, self.state, limit)
        for name, outcome in dataflow.each([entry.shard for entry in entries], indexer):
            if isinstance(outcome, ShardError):
                self.unreadable[name] = str(outcome)
            else:
                self.manifest.entries[name].indexed = outcome
            stage.advance()

    def _index_first_rows(self, limit: int) -> list[Entry]:
        """Index ever larger groups of shards until they hold enough rows, and forget the shards after them."""
        waiting = iter(self.manifest.entries.values())
        taken: list[Entry] = []
        with self.progress.stage("index") as stage:
            while limit and (group := list(islice(waiting, len(taken) + 1))):
                self._index(group, stage, limit)
                for entry in group:
                    if not limit:
                        break
                    if entry.indexed and entry.indexed.rows > limit:
                        self._index([entry], stage, limit)
                    limit -= min(limit, entry.indexed.rows) if entry.indexed else 0
                    taken.append(entry)
        self.manifest.entries = {entry.shard.name: entry for entry in taken}
        self.unreadable = {name: why for name, why in self.unreadable.items() if name in self.manifest.entries}
        return taken

    def _checked(self, wave: list[Entry]) -> list[Entry]:
        """Refuse a job whose prompts do not fit the input's columns."""
        shards = [entry.indexed for entry in self.entries if entry.indexed]
        if any(indexed.rows_read for indexed in shards):
            if not any(indexed.media_refs for indexed in shards):
                self.progress.say("No row holds media. If some should, name their columns in input.media.")
            columns = output.unified_columns(self.entries).names
            for name, task in self.recipe.job.tasks.items():
                Prompter(name, task).check_columns(columns)
                if task.prompt is None and not task.embedding and not any(indexed.has_prompts for indexed in shards):
                    raise ConfigError(f"The input holds no prompts: pass --prompt or set tasks.{name}.prompt.")
        return [entry for entry in wave if entry.shard.name not in self.unreadable]
