"""Step 3, seen from the driver: a dataset that stays, with its models loaded, and takes work as it is planned."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

import ray
from ray.data import Dataset
from ray.exceptions import RayError

from pipeline.engines.base import EngineSpec
from pipeline.errors import MmpipeError
from pipeline.planning.placement import Cluster, Placement
from pipeline.planning.resolved import ResolvedJob
from pipeline.records import Shard
from pipeline.runners import dataflow, pacing
from pipeline.runners.cluster import on_this_node
from pipeline.runners.coordinator import Coordinator
from pipeline.runners.metrics import QueueGauge
from pipeline.runners.ray_internals import scheduling_every, watching
from pipeline.runners.wiring import wire
from pipeline.stages.group import Work
from pipeline.stages.parcels import Parcel
from pipeline.state.folder import StateFolder

_STOP_SECONDS = 20.0
_GRACE_SECONDS = 3.0  # for the actors to leave by themselves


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
    """Its actors start and import at once, and load their weights when `load` says what for."""

    def __init__(
        self, resolved: ResolvedJob, state: StateFolder, cluster: Cluster, placement: Placement, local: bool
    ) -> None:
        self.model, self.placement = resolved.job.model, placement
        self.spec: EngineSpec | None = None
        self._cluster = cluster
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._submissions: list[_Submission] = []
        self._failure: BaseException | None = None
        self._aborted = threading.Event()
        self._coordinator = ray.remote(Coordinator).options(**on_this_node()).remote()
        dataset = wire(resolved, state, cluster, placement, self._coordinator, local)
        self._queues = QueueGauge(state.output)
        self._thread = threading.Thread(target=self._collect, args=(dataset,), name="mmpipe-chain", daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._failure is None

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
            if self._thread.is_alive():
                with suppress(RayError):
                    (self._let_it_end if idle else self._stop_engines)()
        finally:
            self._aborted.set()
            self._thread.join(_STOP_SECONDS)
            ray.kill(self._coordinator)

    def _let_it_end(self) -> None:
        self._coordinator.close.remote()
        self._thread.join(_GRACE_SECONDS)

    def _stop_engines(self) -> None:
        deadline = time.monotonic() + _STOP_SECONDS
        while ray.get(self._coordinator.stop.remote(), timeout=_STOP_SECONDS) and time.monotonic() < deadline:
            time.sleep(0.05)

    def _collect(self, dataset: Dataset) -> None:
        try:
            with (
                scheduling_every(pacing.PACES[self.placement.device].scheduling_seconds),
                watching(dataset, self._step),
            ):
                for parcel in dataflow.results(dataset):
                    try:
                        self._take(parcel)
                    except Exception as error:  # Ray would kill the engines before they have stored their answers
                        self._fail(error)
        except BaseException as error:
            self._fail(error)
        finally:
            self._queues.set({})

    def _step(self, held: dict[str, int]) -> None:
        self._queues.update(held)
        if self._aborted.is_set():
            raise MmpipeError("The run was stopped.")

    def _take(self, parcel: Parcel) -> None:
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
