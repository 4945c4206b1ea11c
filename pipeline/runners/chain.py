"""Step 3, seen from the driver: a dataset that stays, with its models loaded, and takes work as it is planned."""

import copy
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

import ray
from ray.data import Dataset
from ray.exceptions import RayError

from pipeline.config.nodes import KEPT_OFF
from pipeline.engines.base import EngineSpec
from pipeline.errors import MmpipeError
from pipeline.planning.placement import grown
from pipeline.planning.resolved import ResolvedJob
from pipeline.records import Shard
from pipeline.runners import dataflow, pacing
from pipeline.runners.cluster import LOOK_SECONDS, live_cluster, on_this_node
from pipeline.runners.coordinator import Coordinator
from pipeline.runners.metrics import QueueGauge
from pipeline.runners.ray_internals import Sizes, scheduling_every, watching
from pipeline.runners.reservation import Reservation
from pipeline.runners.wiring import wire
from pipeline.stages.group import Work
from pipeline.stages.parcels import Parcel
from pipeline.state.folder import StateFolder

_STOP_SECONDS = 20.0
_GRACE_SECONDS = 3.0  # for the actors to leave by themselves
_STALLED_SECONDS = 20.0  # without an answer and without a place for an actor whose node was lost


@dataclass
class _Submission:
    report: Callable[[Parcel], None]
    waiting: set[int]  # its orders' numbers
    answered: Future[float] = field(default_factory=Future)
    seen: Counter[int] = field(default_factory=Counter)  # parcels, by order
    expected: dict[int, int] = field(default_factory=dict)

    def take(self, parcel: Parcel) -> None:
        self.report(parcel)
        self.seen[parcel.order] += 1
        if parcel.last_of:
            self.expected[parcel.order] = parcel.last_of
        if self.seen[parcel.order] == self.expected.get(parcel.order):
            self.waiting.discard(parcel.order)


class Chain:
    """Its actors start and import at once, and load their weights when `load` says what for.

    It takes on nodes that join. Ray restarts the actors of a lost node where there is room, and their parcels wait
    for that. If there is none, and the others have run out of work, the chain is `displaced`: it ends, and its
    submissions count as answered, so that the driver finds what is missing and gives that to a new chain.
    """

    def __init__(self, resolved: ResolvedJob, state: StateFolder, reservation: Reservation, local: bool) -> None:
        self.model, self.placement = resolved.job.model, reservation.placement
        self.spec: EngineSpec | None = None
        self.displaced = False
        self._job, self._reservation, self._cluster = resolved.job, reservation, live_cluster()
        self._new_sizes: SimpleQueue[Sizes] = SimpleQueue()
        self._moved = self._metered = time.monotonic()
        self.gpu_seconds = 0.0
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._submissions: list[_Submission] = []
        self._failure: BaseException | None = None
        self._aborted = threading.Event()
        self._ended_well = False
        self._coordinator = ray.remote(Coordinator).options(**on_this_node()).remote()
        # Ray pickles the job on its own threads, and fails if the driver caches a property on it meanwhile.
        dataset = wire(copy.deepcopy(resolved), state, self._cluster, reservation, self._coordinator, local)
        self._queues = QueueGauge(state.output)
        self._thread = threading.Thread(target=self._collect, args=(dataset,), name="mmpipe-chain", daemon=True)
        self._thread.start()
        self._follower = threading.Thread(target=self._follow_nodes, name="mmpipe-nodes", daemon=True)
        self._follower.start()

    @property
    def running(self) -> bool:
        return self._failure is None and not self.displaced

    def load(self, spec: EngineSpec) -> None:
        self.spec = spec
        self._coordinator.post_spec.remote(spec)

    def submit(
        self, resolved: ResolvedJob, run: str, work: Sequence[tuple[Shard, Work]], report: Callable[[Parcel], None]
    ) -> Future[float]:
        """The time at which the last answer came. `report` gets each parcel on another thread, and may raise."""
        assert self.spec
        orders = pacing.orders(resolved, run, self.placement, self.spec, work, self._numbers)
        workers = pacing.workers(self._cluster, self.placement, len(orders))

        def report_spread(parcel: Parcel) -> None:
            parcel.busy = {stage: seconds / workers[stage] for stage, seconds in parcel.busy.items()}
            report(parcel)

        submission = _Submission(report_spread, {order.number for order in orders})
        with self._lock:
            if self.displaced:
                submission.answered.set_result(time.monotonic())
                return submission.answered
            if self._failure:
                raise self._failure
            self._submissions.append(submission)
            unanswered = {number for each in self._submissions for number in each.waiting}
        ray.get(self._coordinator.begin_run.remote(run, resolved))
        ray.get(self._coordinator.post.remote(orders, unanswered))
        return submission.answered

    def close(self) -> None:
        """Have each engine store the answers that it holds, then free the actors."""
        idle = self.running and not self._submissions
        self._fail(MmpipeError("The encoders and engines were stopped before they had answered."))
        try:
            if self._thread.is_alive() and not self.displaced:
                with suppress(RayError):
                    (self._let_it_end if idle else self._stop_engines)()
        finally:
            self._aborted.set()
            self._thread.join(_STOP_SECONDS)
            self._follower.join(_STOP_SECONDS)
            ray.kill(self._coordinator)
            if not self._ended_well:  # a failed dataset holds its actors until the driver collects garbage
                self._reservation.kill_actors()
            self._meter()
            self._reservation.close()

    def _let_it_end(self) -> None:
        if self.placement.engines.gpus:  # or they would die with their placement group, which vLLM logs as a crash
            self._stop_engines()
        self._coordinator.close.remote()
        self._thread.join(_GRACE_SECONDS)

    def _stop_engines(self) -> None:
        while ray.get(self._coordinator.stop.remote(_STOP_SECONDS), timeout=_STOP_SECONDS):
            time.sleep(0.05)

    def _follow_nodes(self) -> None:
        try:
            while not self._aborted.wait(LOOK_SECONDS):
                self._meter()
                if reason := ray.get(self._coordinator.failure.remote()):
                    raise MmpipeError(reason)
                self._cluster = live_cluster()
                self.placement = grown(self._job, self.placement, self._cluster)
                self._new_sizes.put(pacing.sizes(self._job, self._cluster, self.placement))
                if time.monotonic() - self._moved < LOOK_SECONDS:
                    continue
                if not (self._submissions and self._reservation.lacks_a_node()):
                    self._moved = time.monotonic()
                elif time.monotonic() - self._moved > _STALLED_SECONDS:
                    self._give_way()
        except BaseException as error:
            self._fail(error)

    def _meter(self) -> None:
        since, self._metered = self._metered, time.monotonic()
        self.gpu_seconds += self._reservation.gpus() * (self._metered - since)

    def _give_way(self) -> None:
        with self._lock:  # no submission may end before the engines have stored their answers
            self.displaced = True
            with suppress(RayError):
                self._stop_engines()
            self._aborted.set()
            while self._submissions:
                self._submissions.pop().answered.set_result(time.monotonic())

    def _collect(self, dataset: Dataset) -> None:
        dataflow.node_wait_seconds.set(self._job.run.gpu_wait_seconds)
        stages = [stage for stage in KEPT_OFF if stage != "encoders" or self.placement.encoders]
        awaited = stages if self.placement.device == "cpu" else ()
        try:
            with (
                scheduling_every(pacing.PACES[self.placement.device].scheduling_seconds),
                watching(dataset, self._step),
            ):
                for parcel in dataflow.results(dataset, awaited, busy=lambda: bool(self._submissions)):
                    try:
                        self._take(parcel)
                    except Exception as error:  # Ray would kill the engines before they have stored their answers
                        self._fail(error)
            self._ended_well = True
        except BaseException as error:
            self._fail(error)
        finally:
            self._queues.set({})

    def _step(self, held: dict[str, int]) -> Sizes | None:
        self._queues.update(held)
        if self._aborted.is_set():
            raise MmpipeError("The run was stopped.")
        return None if self._new_sizes.empty() else self._new_sizes.get()

    def _take(self, parcel: Parcel) -> None:
        self._moved = time.monotonic()
        with self._lock:
            if submission := next((each for each in self._submissions if parcel.order in each.waiting), None):
                submission.take(parcel)
                if not submission.waiting:
                    self._submissions.remove(submission)
                    submission.answered.set_result(time.monotonic())

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            self._failure = self._failure or error
            while self._submissions:
                self._submissions.pop().answered.set_exception(self._failure)
