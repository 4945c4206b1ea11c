"""Index and group, on CPUs: find which shards need work, and which requests need a GPU."""

import uuid
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import islice

import pyarrow as pa

from pipeline.driver.agenda import Agenda, kind_of
from pipeline.driver.missing_columns import MissingColumns
from pipeline.driver.progress import Progress, Stage
from pipeline.driver.removals import Removals
from pipeline.errors import ConfigError, ShardError
from pipeline.io import storage, tables
from pipeline.io.collector import collector_paused
from pipeline.io.keys import hash_values
from pipeline.planning.changes import refuse_changes, stored_settings, stored_source
from pipeline.planning.resolved import ResolvedJob
from pipeline.records import Shard
from pipeline.runners import dataflow
from pipeline.stages import output
from pipeline.stages.group import UNDER_WAY, Grouper, Work
from pipeline.stages.index import Indexer, is_misworded
from pipeline.stages.marks import Marker
from pipeline.state.folder import SUFFIX, StateFolder
from pipeline.state.links import replacement_finder
from pipeline.state.manifest import Entry, Indexed, Manifest
from pipeline.tasks.kinds import check_columns, prompted

_WAVE_GROWTH = 32  # waves grow up to this many times the first, since each one reads the stored answers' keys
_SHARDS_SEARCHED = 256  # for a column that a prompt names, before the job is refused
_NEAR_WEIGHT = 4  # the parts of one picture's perceptual hash are about as large as this many requests


class Planner:
    """Keeps the manifest for the input as it is now. Saving it is the caller's part."""

    @collector_paused()
    def __init__(
        self,
        resolved: ResolvedJob,
        state: StateFolder,
        stored: Manifest,
        shards: Sequence[Shard],
        skipped: Mapping[str, int],  # files that are in no shard, by suffix
        progress: Progress,
    ) -> None:
        self.resolved, self.state, self.skipped, self.progress = resolved, state, skipped, progress
        self.run = uuid.uuid4().hex
        self.unreadable: dict[str, str] = {}  # shard name to reason
        sizes, foreign = output.list_files(state.output)
        if foreign and not stored.settings:
            raise ConfigError(
                f"The output {state.output} already holds {foreign[0]!r}, which mmpipe did not write: "
                "choose an empty folder."
            )
        self.files = output.inspect_files(state.output, sizes, stored.entries.values())
        self.manifest = Manifest(stored_settings(resolved), state.shared, stored_source(resolved.job), {}, stored.files)
        self._stored = stored
        self._tables = {name.removesuffix(SUFFIX) for name in storage.list_names(state.path("index"))}
        for shard in shards:
            file, was = self.files.get(output.part_name(shard.name)), stored.entries.get(shard.name)
            self.manifest.entries[shard.name] = Entry(
                was.shard if was and was.shard == shard else shard,  # which saving then compares at a glance
                self._if_usable(was.indexed, shard) if was and was.indexed else None,
                file.published if file else None,
            )
        job = resolved.job
        spans_shards = job.marks_copies or job.input.limit is not None
        self.agenda = Agenda(self.manifest, lambda entry: not spans_shards and self._is_at_rest(entry))
        self._kinds: set[Hashable] = set()  # of the shards, when they were last compared with one another
        max_removed = job.output.max_removed if job.output and not job.run.update else None
        self.removals = Removals(stored, self.files, self.manifest, self.agenda, self.unreadable, max_removed)
        if self.files and not job.run.update:
            refuse_changes(stored, self.manifest)
        self.removals.refuse_accidents()
        self._missing_columns = MissingColumns(job)
        self._said: set[str] = set()

    def _if_usable(self, indexed: Indexed, shard: Shard) -> Indexed | None:
        current = indexed.requests_id == self.resolved.requests_id(self.resolved.scan_id(shard))
        usable = current and self._tables.issuperset(indexed.table_ids)
        return indexed if usable and not is_misworded(indexed, self.resolved) else None

    def review(self) -> None:
        """Look for what has gone stale while its shard stayed the same. No other run may be writing."""
        for name, file in self.files.items():
            if file.damaged:
                self.progress.say(f"{name} has been changed or damaged, so it is written again.")
        if self.resolved.job.run.watch_media:
            self._forget_replaced_media()
        if all(entry.indexed for entry in self.agenda.entries):
            self._compare_shards()

    def _forget_replaced_media(self) -> None:
        earlier = [
            (entry, was.indexed)
            for name, entry in self.manifest.entries.items()
            if (was := self._stored.entries.get(name)) and was.indexed and was.shard.version == entry.shard.version
        ]
        if downloads := sum(indexed.downloads for _, indexed in earlier):
            self.progress.say(f"{downloads:,} file(s) came from the web, where a replaced one cannot be noticed.")
        find = replacement_finder(self.state)
        watched = [(entry, old) for entry, old in earlier if old.links_id in self._tables]
        replaced = tables.in_threads(lambda pair: find(pair[0].shard, str(pair[1].links_id)), watched)
        for (entry, old), uri in zip(watched, replaced, strict=True):
            if uri:
                self.progress.say(f"{storage.redact(uri)} has changed, so {entry.shard.name} is read again.")
                storage.remove([self.state.index_file(old.scan_id)])
                entry.indexed = None
        self.agenda.add(entry.shard.name for entry, _ in watched if not entry.indexed)

    @property
    def entries(self) -> list[Entry]:
        return self.readable(self.manifest.entries.values())

    def readable(self, entries: Iterable[Entry]) -> list[Entry]:
        """Those that are indexed, and have not failed."""
        return [entry for entry in entries if entry.indexed and entry.shard.name not in self.unreadable]

    @property
    def columns(self) -> pa.Schema:
        """The user's, over all shards."""
        return output.unified_columns(self.readable(self.agenda.typical))

    def is_done(self, entry: Entry) -> bool:
        if not (entry.indexed and entry.published):
            return False
        retry_all = self.resolved.job.run.retry_failed and entry.published.rows_failed
        return not (entry.indexed.retry or entry.indexed.damage or entry.published.retry or retry_all)

    def _is_at_rest(self, entry: Entry) -> bool:
        indexed, published = entry.indexed, entry.published
        return bool(indexed and published and indexed.rows == published.rows and self.is_done(entry))

    def waves(self, first: int | None) -> Iterator[list[Entry]]:
        """Index the shards that need work, and yield them a wave at a time: `first` of them, then more. None is all."""
        if self.resolved.job.input.limit is not None:
            yield self._checked(self._index_first_rows(self.resolved.job.input.limit))
            return
        waiting = [entry for entry in self.agenda.entries if not self.is_done(entry)]
        # A cluster of copies may reach into any shard.
        size = first = len(waiting) if first is None or self.resolved.job.marks_copies else first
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
        if not self.resolved.job.marks_copies:
            return False
        version = self._version()
        return not all(entry.indexed and entry.indexed.marked_with == version for entry in self.entries)

    def mark(self) -> None:
        """Find the clusters of copies afresh, over the whole input."""
        entries, dedupe = self.entries, self.resolved.job.dedupe
        shards = [entry.indexed for entry in entries if entry.indexed]
        marker = Marker(self.state, dedupe, shards, self._version())
        rows = sum(indexed.rows for indexed in shards) * (_NEAR_WEIGHT if dedupe.near else 1)
        partitions = dataflow.partitions_for(rows, self.resolved.job.run.partition_rows)
        with self.progress.stage("group"):
            for position, indexed in dataflow.exchange(range(len(shards)), marker.read, marker.steps, partitions):
                entries[position].indexed = indexed

    def _version(self) -> str:
        return hash_values([entry.indexed.digest for entry in self.entries if entry.indexed])

    def group(
        self, entries: Sequence[Entry], folder: str | None, under_way: Sequence[Entry] = (), model: int = 0
    ) -> list[tuple[Shard, Work]]:
        """These shards' requests to one model, less those that are answered or that the shards `under_way` make."""
        asking = [(entry.shard, entry.indexed) for entry in entries if entry.indexed and entry.indexed.requests]
        if not asking:
            return []
        taken = [entry.indexed for entry in under_way if entry.indexed]
        partitions = self.partitions([indexed for _, indexed in asking] + taken)
        slots = [own == model for own in self.resolved.slot_models]
        grouper = Grouper(self.resolved.models[model], self.state, self.run, partitions, folder, slots)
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
        rows = sum(indexed.rows for indexed in shards) * self.resolved.answer_weight
        return dataflow.partitions_for(rows, self.resolved.job.run.partition_rows)

    def _index(self, entries: Sequence[Entry], stage: Stage, limit: int | None = None) -> None:
        indexer = Indexer(self.resolved, self.state, limit)
        for name, outcome in dataflow.each([entry.shard for entry in entries], indexer):
            if isinstance(outcome, ShardError):
                self.unreadable[name] = str(outcome)
            else:
                self.manifest.entries[name].indexed = outcome
                self._refuse_short(self.manifest.entries[name], outcome)
            stage.advance()

    def _refuse_short(self, entry: Entry, indexed: Indexed) -> None:
        """Fewer rows from the very same file, or from an empty one, mean a transfer that failed."""
        before = entry.published
        if self.removals.are_allowed or not before or indexed.rows >= before.rows:
            return
        if indexed.scan_id == before.scan_id or not (entry.shard.size or entry.shard.detail):
            reason = f"it gave {indexed.rows:,} rows where the output has {before.rows:,}; --update accepts that."
            self.drop(entry.shard.name, f"{indexed.damage} So {reason}" if indexed.damage else reason)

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
        for name in self.unreadable.keys() - self.manifest.entries.keys():
            del self.unreadable[name]
        return taken

    def _checked(self, wave: list[Entry]) -> list[Entry]:
        """Refuse a job whose prompts do not fit the input's columns, or that would remove too much."""
        shards = [entry.indexed for entry in self.readable(self.agenda.typical) if entry.indexed]
        if any(indexed.rows_read for indexed in shards):
            for warning in check_columns(self.resolved.job, self.columns.names):
                self._say_once(warning)
            for name, task in prompted(self.resolved.job).items():
                if task.prompt is None and not any(indexed.has_prompts for indexed in shards):
                    raise ConfigError(f"The input holds no prompts: pass --prompt or set tasks.{name}.prompt.")
        self._compare_shards()
        self.removals.refuse_accidents()
        return [entry for entry in wave if entry.shard.name not in self.unreadable]

    def _compare_shards(self) -> None:
        typical = self.agenda.typical
        kinds = {kind_of(entry) for entry in typical if entry.indexed}
        if len(kinds) > 1 and (kinds != self._kinds or self._missing_columns.find(typical)):
            self._kinds = kinds
            self.unreadable |= self._missing_columns.find(list(self.manifest.entries.values()))
            self.agenda.add(self.unreadable)
        shards = [entry.indexed for entry in typical if entry.indexed]
        if any(indexed.rows_read for indexed in shards) and not any(indexed.media_refs for indexed in shards):
            self._say_once("No row holds media. If some should, name their columns in input.media.")

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.progress.say(message)
