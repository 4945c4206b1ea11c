import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pipeline.errors import MmpipeError, RowError
from pipeline.models.towers import runner as runner_module
from pipeline.models.towers.base import Tower
from pipeline.models.towers.runner import TowerRunner
from pipeline.records import Prepared
from tests.towers.cases import CPU, error, family_of, items_of, reference, stock_of

WAIT = 60
BROKEN, SHORT = 254, 255


class Echo(Tower):
    """A row for each byte. It records its batches, runs only while `free` is set, and fails on demand."""

    def __init__(self):
        super().__init__(CPU, torch.float32)
        self.batches, self.memory = [], 1000
        self.entered, self.free = threading.Event(), threading.Event()
        self.free.set()

    def tokens(self, item):
        return item.rows

    def encode(self, data, items):
        self.entered.set()
        assert self.free.wait(WAIT)
        if len(data) > self.memory:
            raise torch.OutOfMemoryError
        if BROKEN in data:
            raise ZeroDivisionError("a broken kernel")
        self.batches.append([int(item.data[0]) for item in items])
        return data[data != SHORT, None].float()


@pytest.fixture
def runner():
    with closing(TowerRunner(SimpleNamespace(load_tower=lambda *_: Echo()), "cpu", "float32", 10)) as runner:
        yield runner


def item(value, tokens=1, kind="image"):
    return Prepared(kind, np.full(tokens, value, np.uint8), (tokens,), tokens)


def hold(runner):
    """Keep the tower busy with item 0, so that what follows queues up."""
    runner.tower.free.clear()
    first = runner.submit(item(0))
    assert runner.tower.entered.wait(WAIT)
    return first


def queue_up(runner, items):
    hold(runner)
    futures = [runner.submit(each) for each in items]
    runner.tower.free.set()
    return futures


def values(futures):
    return [future.result(WAIT)[:, 0].tolist() for future in futures]


def test_batches_fill_the_budget_and_an_oversize_item_runs_alone(runner):
    sizes = [4, 6, 3, 25, 5, 4, 1, 2]
    futures = queue_up(runner, [item(number, size) for number, size in enumerate(sizes, 1)])
    assert values(futures) == [[number] * size for number, size in enumerate(sizes, 1)]
    assert runner.tower.batches == [[0], [1, 2], [3], [4], [5, 6, 7], [8]]
    assert runner.encoded == 9
    assert runner.busy_seconds > 0


def test_kinds_are_batched_apart(runner):
    values(queue_up(runner, [item(1), item(2, kind="audio"), item(3), item(4, kind="audio")]))
    assert runner.tower.batches == [[0], [1, 3], [2, 4]]


def test_running_out_of_memory_splits_the_batch_and_fails_only_what_cannot_fit(runner):
    runner.tower.memory = 3
    futures = queue_up(runner, [item(1, 2), item(2, 1), item(3, 4), item(4, 3)])
    too_large = futures.pop(2).exception(WAIT)
    assert isinstance(too_large, RowError)
    assert (too_large.code, too_large.transient) == ("encoder_out_of_memory", True)
    assert values(futures) == [[1, 1], [2], [4, 4, 4]]
    assert runner.encoded == 4
    assert runner.batch_tokens == 3


def test_batches_grow_back_once_memory_is_free(runner, monkeypatch):
    runner.tower.memory = 1
    values(queue_up(runner, [item(1), item(2)]))
    assert runner.batch_tokens == 1
    monkeypatch.setattr(runner_module, "RECOVERY_SECONDS", 0)
    for _ in range(8):
        values([runner.submit(item(3))])
    assert runner.batch_tokens == 10


@pytest.mark.parametrize(("value", "raised"), [(BROKEN, ZeroDivisionError), (SHORT, RuntimeError)])
def test_another_fault_fails_its_batch_and_later_batches_run(runner, value, raised):
    *failed, later = queue_up(runner, [item(1, 5), item(value, 5), item(2, 5)])
    assert [type(future.exception(WAIT)) for future in failed] == [raised, raised]
    assert values([later]) == [[2] * 5]
    assert runner.encoded == 2


def test_a_cancelled_item_is_not_encoded(runner):
    hold(runner)
    cancelled, kept = runner.submit(item(1)), runner.submit(item(2))
    assert cancelled.cancel()
    runner.tower.free.set()
    assert values([kept]) == [[2]]
    assert runner.tower.batches == [[0], [2]]


def test_closing_finishes_what_started_and_fails_what_waits(runner):
    started, waiting = hold(runner), runner.submit(item(1))
    with ThreadPoolExecutor() as pool:
        closed = pool.submit(runner.close)
        assert isinstance(waiting.exception(WAIT), MmpipeError)
        runner.tower.free.set()
        closed.result(WAIT)
    assert started.result(0).tolist() == [[0]]
    with pytest.raises(MmpipeError, match="closed"):
        runner.submit(item(2))


def test_cores_take_a_batch_each_and_a_lone_batch_takes_them_all():
    together, seen, usual = threading.Barrier(2), [], torch.get_num_threads()

    class Counting(Echo):
        def encode(self, data, items):
            seen.append((int(data[0]), torch.get_num_threads(), os.sched_getscheduler(0)))
            if data[0]:
                together.wait(WAIT)
            return super().encode(data, items)

    family = SimpleNamespace(load_tower=lambda *_: Counting())
    with closing(TowerRunner(family, "cpu", "float32", 10, cores=2)) as runner:
        values([runner.submit(item(0))])
        with runner._changed:
            futures = [runner.submit(item(number, 10)) for number in (1, 2)]
        assert values(futures) == [[1] * 10, [2] * 10]
    torch.set_num_threads(usual)
    assert sorted(seen) == [(0, 2, os.SCHED_IDLE), (1, 1, os.SCHED_IDLE), (2, 1, os.SCHED_IDLE)]
    assert os.sched_getscheduler(0) != os.SCHED_IDLE


def test_many_threads_each_get_their_own_rows(runner):
    items = [item(number, 1 + number % 7) for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda each: runner.submit(each).result(WAIT), items))
    assert [result[:, 0].tolist() for result in results] == [each.data.tolist() for each in items]
    assert runner.encoded == 200


@pytest.mark.parametrize(
    ("dtype", "stored", "tolerance"),
    [("float32", np.float32, 1e-5), ("float16", np.float16, 3e-3), ("bfloat16", np.uint16, 2e-2)],
)
def test_a_real_towers_rows_come_back_in_its_precision(dtype, stored, tolerance):
    items = items_of("inkling-image", 2) + items_of("inkling-audio", 2)
    for each in items:
        each.data.flags.writeable = False  # as Ray's object store hands them over
    with closing(TowerRunner(family_of("inkling-image"), "cpu", dtype)) as runner:
        results = [future.result(WAIT) for future in [runner.submit(each) for each in items]]
    for result, expected in zip(results, reference(stock_of("inkling-image"), items), strict=True):
        assert result.dtype == stored
        assert error(torch.from_numpy(result).view(getattr(torch, dtype)), expected) < tolerance


def test_a_missing_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(MmpipeError, match="torch sees none"):
        TowerRunner(family_of("smolvlm"), "gpu", "bfloat16")
