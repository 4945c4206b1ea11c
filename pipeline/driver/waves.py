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
        self.placement: Placement | None = None
        self._under_way: deque[_Wave] = deque()
        self._numbers = itertools.count()

    def answer(self, publisher: Publisher, summary: Summary) -> None:
        """Index, answer and publish every shard that needs it, and count what that took."""
        self._publisher = publisher
        storage.remove_tree(self._state.path("work"))
        try:
            for wave in self._indexed_waves():
                self._begin(wave)
                if self._tally.stage.done:  # while the engines load, the CPUs have nothing better to do than index
                    self._publish(unanswered=_WAVES_AHEAD)
                else:
                    self._publish(unanswered=len(self._under_way))
            self._publish(unanswered=0)
            self._mark()
            if outdated := publisher.outdated():  # as when the last wave added a column
                self._begin(outdated)
                self._publish(unanswered=0)
        except CapReached as cap:
            self._runner.unload()  # the engines store their answers
            self._mark()
            publisher.stop(summary, str(cap))
        finally:
            self._tally.add_to(summary)
        self._runner.end_run()
        storage.remove_tree(self._state.path("work"))

    def plan(self) -> Plan:
        """Index every shard that needs it, and count what answering them would take."""
        waiting: list[Entry] = []
        if self._has_work():
            self.connect()
            waiting = [entry for wave in self._planner.waves(None) for entry in wave]
        self._mark()
        work = [part for _, part in self._planner.group(waiting, None)]
        placement = self.connect() if work else None
        spec = placement and engine_spec(self._resolved, placement, work)
        tokens = sum(part.prompt_tokens for part in work)
        shares = spec and spec.backend == "vllm" and spec.shares_prefixes
        return Plan(
            media_to_encode=sum(part.media for part in work),
            requests_to_generate=sum(part.requests for part in work),
            prompt_tokens=tokens,
            prompt_tokens_computed=tokens - sum(part.shared_tokens for part in work if shares),
            max_completion_tokens=sum(part.max_tokens for part in work),
            context_length=spec.context_length if spec else 0,
        )

    def connect(self) -> Placement | None:
        """Join Ray and check that the job fits it. A job that only dedupes has no placement."""
        if not self._joined:
            with self._progress.stage("start"):
                self._runner.join(self._resolved, self._state, self._stack)
                self._stack.enter_context(self._metrics.exported())
                if self._resolved.model:
                    self.placement = self._runner.place(self._resolved, self._progress.say)
                else:
                    self._progress.say("The job names no model, so it only marks the copies among its rows.")
            self._joined = True
        return self.placement

    def _has_work(self) -> bool:
        entries = self._planner.manifest.entries.values()
        return not all(map(self._planner.is_done, entries)) or bool(self._resolved.job.input.limit)

    def _indexed_waves(self) -> Iterator[list[Entry]]:
        if not self._has_work():
            return
        placement = self.connect()
        if placement and not all(entry.indexed for entry in self._planner.manifest.entries.values()):
            self._runner.start_early(self._resolved, self._state, placement)
        yield from self._planner.waves(self._resolved.job.run.wave_shards or max(_FIRST_SHARDS, self._runner.cpus()))

    def _mark(self) -> None:
        if self._planner.needs_marks:
            self.connect()
            self._planner.mark()

    def _begin(self, wave: list[Entry]) -> None:
        self.connect()
        self._publisher.save_manifest()
        self._publisher.new_rows.check_read(wave)
        self._tally.allow_for_retries(wave, self._resolved.slots)
        self._mark()
        names = {entry.shard.name for entry in wave}
        taken = {entry.shard.name for entry in self._entries_under_way()}
        # Earlier files are written again when this wave changes their columns.
        outdated = [entry for entry in self._publisher.outdated(names) if entry.published or entry.shard.name in names]
        if entries := [entry for entry in outdated if entry.shard.name not in taken]:
            self._under_way.append(self._submit(entries, self._entries_under_way(), passes=1))

    def _entries_under_way(self) -> list[Entry]:
        return [entry for wave in self._under_way for entry in wave.entries]

    def _submit(self, entries: list[Entry], under_way: list[Entry], passes: int) -> _Wave:
        self._compact()
        planner = self._planner
        folder = self._state.path("work", f"{planner.run}-{next(self._numbers)}")
        work = planner.group(entries, folder, under_way)
        self._metrics.count_reuse(entries, work)
        answered: futures.Future[float] = futures.Future()
        if work and self.placement:
            if not self._runner.serves(self._resolved, self.placement, work):
                self._wait(futures.ALL_COMPLETED)
            self._tally.expect(sum(part.requests for _, part in work))
            named = {entry.shard.name for entry in entries + under_way} | planner.unreadable.keys()
            more = not all(name in named or planner.is_done(entry) for name, entry in planner.manifest.entries.items())
            answered = self._runner.submit(
                self._resolved, self._state, planner.run, self.placement, work, self._tally.count, more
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
        for name, reason in self._tally.take_failed_shards():
            self._planner.drop(name, reason)
        self._compact()
        if readable := [entry for entry in wave.entries if entry.shard.name not in self._planner.unreadable]:
            self._publisher.publish(readable)
        self._mark()
        names = {entry.shard.name for entry in wave.entries}
        if left := [entry for entry in self._publisher.outdated() if entry.shard.name in names]:
            if wave.passes == _PASSES:
                raise MmpipeError(f"{len(left)} shard(s) still lack answers after {_PASSES} passes; run again.")
            # Later waves have left their copies of these requests to this one, so it keeps its place before them.
            self._under_way.appendleft(self._submit(left, [], wave.passes + 1))

    def _compact(self) -> None:
        store = AnswerStore(self._state.answers)
        if files := store.to_compact():
            with self._progress.stage("compact"):
                merge_answers(store, files, self._resolved.job.run.partition_rows)
