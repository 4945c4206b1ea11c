"""The loop over a job's waves of shards. While the GPUs answer one, the next is indexed and the last is published."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from concurrent import futures
from contextlib import ExitStack
from dataclasses import dataclass

from pipeline.driver.planner import Planner
from pipeline.driver.publisher import Publisher
from pipeline.driver.steps import Left, Steps
from pipeline.driver.summary import Plan, Summary
from pipeline.driver.tally import CapReached, Tally
from pipeline.errors import MmpipeError
from pipeline.io import storage
from pipeline.planning.placement import Placement
from pipeline.runners.compaction import merge_answers
from pipeline.runners.metrics import Metrics
from pipeline.runners.runner import Runner
from pipeline.runners.specs import engine_spec
from pipeline.stages.generate import FLUSH_SECONDS
from pipeline.state.answers import AnswerStore
from pipeline.state.manifest import Entry

_PASSES = 6  # over one wave: a dead engine's last answers, or a changed shard's work, take another
_FIRST_SHARDS = 16
_WAVES_AHEAD = 2  # that wait for the GPUs while a further one is indexed
_STORED_SECONDS = 3 * FLUSH_SECONDS  # after which an engine that is still busy has stored what it answered


@dataclass
class _Wave:
    entries: list[Entry]
    answered: futures.Future[float]  # when
    folder: str  # of its work items
    passes: int


class Waves:
    """Ray is joined on first need, so a run with nothing to do never starts it."""

    def __init__(self, planner: Planner, stack: ExitStack, runner: Runner) -> None:
        self._planner, self._stack, self._runner = planner, stack, runner
        self._resolved, self._state, self._progress = planner.resolved, planner.state, planner.progress
        self._tally = Tally(self._progress, self._resolved.job.run, runner)
        self.busy = self._tally.busy
        self._metrics = Metrics(self._state.output, planner.manifest, self._tally.counts)
        self._joined = False
        self._steps = Steps(planner)
        self._placements: list[Placement] = []  # for each of the job's models
        self._model = 0  # the one whose turn it is
        self._under_way: deque[_Wave] = deque()
        self._put_off: list[list[Entry]] = []  # waves that need another model, or a cascade's threshold
        self._numbers = itertools.count()

    def answer(self, publisher: Publisher, summary: Summary) -> None:
        """Index, answer and publish every shard that needs it, and count what that took."""
        self._publisher, self._summary = publisher, summary
        storage.remove_tree(self._state.path("work"))
        store = AnswerStore(self._state.answers)
        earlier = set(store.files())
        try:
            for wave in self._indexed_waves():
                self._begin(wave)
                if self._tally.stage.done:  # while the engines load, the CPUs have nothing better to do than index
                    self._publish(unanswered=_WAVES_AHEAD)
                else:
                    self._publish(unanswered=len(self._under_way))
            self._see_through()
            self._mark()
            if outdated := publisher.outdated():  # as when the last wave added a column
                self._begin(outdated)
                self._see_through()
            self._runner.end_run()
        except CapReached as cap:
            self._runner.unload()  # the engines store their answers, of which the last have not been counted
            self._tally.counts |= store.count_run(self._planner.run, set(store.files()) - earlier)
            self._mark()
            publisher.stop(summary, str(cap))
        finally:
            self._tally.add_to(summary)
            self._tally.finish()
        storage.remove_tree(self._state.path("work"))

    def plan(self) -> Plan:
        """Index every shard that needs it, and count what answering them would take."""
        waiting: list[Entry] = []
        if self._has_work():
            self.connect()
            waiting = [entry for wave in self._planner.waves(None) for entry in wave]
        self._mark()
        self._steps.settle(waiting)
        plan = Plan()
        for model, resolved in enumerate(self._resolved.models):
            if work := [part for _, part in self._planner.group(waiting, None, model=model)]:
                self.connect()
                plan.add(work, engine_spec(resolved, self._placements[model], work))
        return plan

    @property
    def placement(self) -> Placement | None:
        return self._placements[self._model] if self._placements else None

    def connect(self) -> Placement | None:
        """Join Ray and check that the job fits it. A job that only dedupes has no placement."""
        if not self._joined:
            with self._progress.stage("start"):
                self._runner.join(self._resolved, self._state, self._stack)
                self._stack.enter_context(self._metrics.exported())
                if self._resolved.model:
                    self._placements = [self._runner.place(own, self._progress.say) for own in self._resolved.models]
                else:
                    self._progress.say("The job names no model, so it only marks the copies among its rows.")
            self._joined = True
        return self.placement

    def _has_work(self) -> bool:
        entries = self._planner.agenda.entries
        return not all(map(self._planner.is_done, entries)) or bool(self._resolved.job.input.limit)

    def _indexed_waves(self) -> Iterator[list[Entry]]:
        if not self._has_work():
            return
        placement = self.connect()
        if placement and not all(entry.indexed for entry in self._planner.agenda.entries):
            self._runner.start_early(self._resolved.models[0], self._state, placement)
        yield from self._planner.waves(self._resolved.job.run.wave_shards or max(_FIRST_SHARDS, self._runner.cpus()))

    def _mark(self) -> None:
        if self._planner.needs_marks:
            self.connect()
            self._planner.mark()

    def _begin(self, wave: list[Entry]) -> None:
        self.connect()
        self._publisher.save_manifest()
        self._publisher.new_rows.check_read(wave)
        self._tally.allow_for_retries(wave, len(self._resolved.slot_models))
        self._mark()
        names = {entry.shard.name for entry in wave}
        taken = {entry.shard.name for entry in itertools.chain(self._entries_under_way(), *self._put_off)}
        # Earlier files are written again when this wave changes their columns.
        outdated = [entry for entry in self._publisher.outdated(names) if entry.published or entry.shard.name in names]
        self._queue([entry for entry in outdated if entry.shard.name not in taken])

    def _see_through(self) -> None:
        """Finish the waves that have begun. Each model has its turn at all that it can answer before the next loads."""
        self._publish(unanswered=0)
        while self._put_off:
            waves, self._put_off = self._put_off, []
            left = self._steps.settle(list(itertools.chain(*waves)))
            wanted = set().union(*left.values())
            assert wanted or not left, "Requests wait for answers that nothing will give."
            if wanted and self._model not in wanted:
                self._model = min(wanted)
            for wave in waves:
                self._queue(self._keep_for_this_model(wave, left))
                self._publish(unanswered=_WAVES_AHEAD)
            self._publish(unanswered=0)

    def _keep_for_this_model(self, wave: list[Entry], left: Left) -> list[Entry]:
        """Put off the unfinished shards that have nothing to ask of it."""
        others = {name for name, models in left.items() if self._model not in models}
        if later := [entry for entry in wave if entry.shard.name in others]:
            self._put_off.append(later)
        return [entry for entry in wave if entry.shard.name not in others]

    def _queue(self, entries: list[Entry]) -> None:
        if entries:
            self._under_way.append(self._submit(entries, self._entries_under_way(), passes=1))

    def _entries_under_way(self) -> list[Entry]:
        return [entry for wave in self._under_way for entry in wave.entries]

    def _submit(self, entries: list[Entry], under_way: list[Entry], passes: int) -> _Wave:
        self._compact()
        planner, resolved = self._planner, self._resolved.models[self._model]
        folder = self._state.path("work", f"{planner.run}-{next(self._numbers)}")
        work = planner.group(entries, folder, under_way, self._model)
        self._metrics.count_reuse(entries, work)
        answered: futures.Future[float] = futures.Future()
        if work and self.placement:
            if not self._runner.serves(resolved, self.placement, work):
                self._wait(futures.ALL_COMPLETED)
            self._tally.expect(sum(part.requests for _, part in work))
            named = {entry.shard.name for entry in entries + under_way} | planner.unreadable.keys()
            more = not all(entry.shard.name in named or planner.is_done(entry) for entry in planner.agenda.entries)
            more |= any(entry.indexed and entry.indexed.waiting for entry in entries)
            answered = self._runner.submit(
                resolved, self._state, planner.run, self.placement, work, self._tally.count, more
            )
        else:
            answered.set_result(time.monotonic())
        return _Wave(entries, answered, folder, passes)

    def _publish(self, unanswered: int) -> None:
        """Publish the waves that are ready, and wait until no more than this many are with the GPUs."""
        while self._under_way:
            waiting = sum(not wave.answered.done() for wave in self._under_way)
            first = self._under_way[0].answered
            # An engine stores its answers as soon as it has nothing else to do, and otherwise by the clock.
            if first.done() and (time.monotonic() - first.result() > _STORED_SECONDS or not waiting):
                self._finish(self._under_way.popleft())
            elif waiting > unanswered:
                self._wait(futures.FIRST_COMPLETED, first.result() + _STORED_SECONDS if first.done() else None)
            else:
                return

    def _wait(self, until: str, deadline: float | None = None) -> None:
        waiting = [wave.answered for wave in self._under_way if not wave.answered.done()]
        with self._progress.showing(self._tally.stage):
            futures.wait(waiting, deadline and max(0, deadline - time.monotonic()), until)
        for wave in self._under_way:
            if wave.answered.done():
                wave.answered.result()

    def _finish(self, wave: _Wave) -> None:
        storage.remove_tree(wave.folder)
        self._tally.add_to(self._summary)  # for the record that a killed run leaves
        for name, reason in self._tally.take_failed_shards():
            self._planner.drop(name, reason)
        self._compact()
        entries = [entry for entry in wave.entries if entry.shard.name not in self._planner.unreadable]
        unfinished, advanced = self._steps.follow(entries)
        entries = self._keep_for_this_model(entries, unfinished)
        self._publisher.publish([entry for entry in entries if entry.shard.name not in unfinished])
        self._mark()
        names = {entry.shard.name for entry in entries}
        outdated = {entry.shard.name for entry in self._publisher.outdated()} & names
        left = [entry for entry in entries if entry.shard.name in outdated or entry.shard.name in unfinished]
        if advanced:
            self._queue(left)
        elif left:
            if wave.passes == _PASSES:
                raise MmpipeError(f"{len(left)} shard(s) still lack answers after {_PASSES} passes; run again.")
            # Later waves have left their copies of these requests to this one, so it keeps its place before them.
            self._under_way.appendleft(self._submit(left, [], wave.passes + 1))

    def _compact(self) -> None:
        store = AnswerStore(self._state.answers)
        if files := store.to_compact():
            with self._progress.stage("compact"):
                merge_answers(store, files, self._resolved.job.run.partition_rows)
