"""The measurements of one tower, in a process of its own."""

import copy
import gc
import os
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable
from itertools import cycle, pairwise
from pathlib import Path

import numpy as np
import torch

from benchmarks.stock_towers import Stock
from benchmarks.tower_cases import CASES, RandomFamily
from pipeline.models.towers.base import join_bytes
from pipeline.models.towers.ops import Ops
from pipeline.models.towers.runner import TowerRunner
from pipeline.records import Prepared

GPU = torch.device("cuda", 0)
ITEMS = 64
MATMUL_SIDE = 8192
SETTLE_SECONDS = 0.7  # a busy card soon reaches its power limit and lowers its clocks
RUNNER_SECONDS = 2.0
GIB = 2**30


class Trial:
    def __init__(self, name: str, compiled: bool) -> None:
        self.cache = tempfile.TemporaryDirectory()
        os.environ["TRITON_CACHE_DIR"] = self.cache.name
        torch.set_grad_enabled(False)
        torch.backends.cudnn.allow_tf32 = False  # the reference is true float32
        self.case = CASES[name]
        self.items = self.case.items(ITEMS, seed=0)
        self.exact = self.case.stock(GPU)
        self.stock = copy.deepcopy(self.exact).cast(torch.bfloat16)
        self.family = RandomFamily(self.case.family, self.stock)
        self.family.weights = {name: weight.cpu() for name, weight in self.family.weights.items()}

        began = time.perf_counter()
        self.tower = self.family.load_tower(GPU, torch.bfloat16)
        self.tower.embed(self.items)[-1].cpu()
        self.result: dict = {"target": self.case.target, "warm_up_seconds": time.perf_counter() - began}
        self.result["kernels_compiled"] = self.count_kernels()
        new_sizes = [self.case.items(count, seed=count, sides=(28, 1400)) for count in (1, 2, 7, 16)]
        ours = [rows for items in new_sizes for rows in self.tower.embed(items)]
        self.result["kernels_compiled_later"] = self.count_kernels() - self.result["kernels_compiled"]
        self.errors = {"new_sizes": error(ours, encode_singly(self.exact, sum(new_sizes, [])))}  # noqa: RUF017
        self.expected = encode_singly(self.exact, self.items)
        self.compare_float16()

        self.inputs = self.stock.inputs(self.items)
        self.peers = {"stock_eager": self.stock}
        if compiled:
            self.peers["stock_compiled"] = compile_blocks(copy.deepcopy(self.stock))
        for peer in self.peers.values():
            peer(*self.inputs)
        release_memory()

    def count_kernels(self) -> int:
        return sum(1 for _ in Path(self.cache.name).glob("*/*.ttir"))

    def compare_float16(self) -> None:
        ours = self.family.load_tower(GPU, torch.float16).embed(self.items)
        stock = encode_singly(self.exact.cast(torch.float16), self.items)
        self.errors |= {"ours_float16": error(ours, self.expected), "stock_float16": error(stock, self.expected)}
        del self.exact

    def measure(self) -> dict:
        data = join_bytes(self.items).to(GPU)
        sides = {name: lambda peer=peer: peer(*self.inputs) for name, peer in self.peers.items()}
        sides["ours"] = lambda: self.tower.encode(data, self.items)
        self.errors["stock"] = error([sides["stock_eager"]()], self.expected)
        self.errors["ours"] = error([sides["ours"]()], self.expected)
        weights = sum(weight.nbytes for weight in self.family.weights.values())
        working = {name: working_memory(sides[name]) for name in ("stock_eager", "ours")}
        self.result["peak_gib"] = {name: (weights + size) / GIB for name, size in working.items()}
        seconds = {name: sustained_seconds(side) for name, side in sides.items()}
        if transformer := getattr(self.tower, "transformer", None):
            matmul = matmul_rate()
            self.result |= {"ops": transformer.ops.name, "matmul_tflops": matmul / 1e12}
            transformer.ops = Ops()
            self.errors["plain"] = error([sides["ours"]()], self.expected)
            seconds["plain"] = sustained_seconds(sides["ours"])
            self.result["share_of_matmul"] = {name: self.work() / taken / matmul for name, taken in seconds.items()}
        self.result["items_per_second"] = {name: ITEMS / taken for name, taken in seconds.items()}
        self.measure_runner()
        self.run_short_of_memory(weights + working["ours"] // 2)
        return self.result | {"error": self.errors}

    def work(self) -> int:
        """Floating-point operations in the blocks' matmuls and attention, and nothing else."""
        shape, lengths = self.tower.transformer.shape, list(map(self.tower.tokens, self.items))
        sequences = [lengths] * shape.layers
        if self.case.family == "qwen2_5_vl":
            windows = self.tower.by_window(self.items)[1].lengths
            sequences = [lengths if block in self.tower.whole_blocks else windows for block in range(shape.layers)]
        matmuls = 8 * shape.width + (6 if shape.gated else 4) * shape.mlp
        return sum(n * shape.width * (matmuls + 4 * n) for block in sequences for n in block)

    def measure_runner(self) -> None:
        runner = TowerRunner(self.family, "gpu", "bfloat16")
        self.errors["runner"] = error(encode_all(runner, self.items * 3), self.expected * 3)
        in_flight = 4 * runner.batch_tokens * ITEMS // sum(map(runner.tower.tokens, self.items))
        futures, items, marks = deque(), cycle(self.items), []
        for duration in (SETTLE_SECONDS, RUNNER_SECONDS):
            deadline, last_busy = time.perf_counter() + duration, runner.busy_seconds
            # Each mark is taken just as a batch arrives, so that whole batches lie between them.
            while time.perf_counter() < deadline or runner.busy_seconds == last_busy:
                last_busy = runner.busy_seconds
                futures.append(runner.submit(next(items)))
                if len(futures) > in_flight:
                    futures.popleft().result()
            marks.append((time.perf_counter(), runner.encoded, runner.busy_seconds))
        runner.close()
        elapsed, encoded, busy = np.subtract(marks[1], marks[0]).tolist()
        self.result["items_per_second"]["runner"] = encoded / elapsed
        self.result["runner_busy_share"] = busy / elapsed

    def run_short_of_memory(self, allowance: int) -> None:
        """One batch of everything, with half the memory that it needs."""
        release_memory()
        share = (torch.cuda.memory_reserved() + allowance) / torch.cuda.get_device_properties(GPU).total_memory
        budget = sum(map(self.tower.tokens, self.items))
        runner = TowerRunner(self.family, "gpu", "bfloat16", batch_tokens=budget, gpu_memory=share)
        self.errors["short_of_memory"] = error(encode_all(runner, self.items * 3), self.expected * 3)
        self.result["split_when_short_of_memory"] = runner.batch_tokens < budget
        runner.close()


def compile_blocks(stock: Stock) -> torch.nn.Module:
    """Repeated blocks share one compiled graph; compiling the whole model takes minutes."""
    lists = [module for module in stock.modules() if isinstance(module, torch.nn.ModuleList)]
    for block in [block for blocks in lists for block in blocks]:
        block.compile(dynamic=False)
    if audio := getattr(stock, "audio", None):
        audio.compile(dynamic=False)
    return stock


def encode_singly(stock: Stock, items: list[Prepared]) -> list[torch.Tensor]:
    return [stock(*stock.inputs([item])) for item in items]


def encode_all(runner: TowerRunner, items: list[Prepared]) -> list[torch.Tensor]:
    futures = [runner.submit(item) for item in items]
    return [torch.from_numpy(future.result()).view(torch.bfloat16) for future in futures]


def error(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The norm of the difference over the norm of the reference. `actual` may be whole or cut into items."""
    parts = actual[0].split([len(rows) for rows in expected]) if len(actual) == 1 else actual
    missed = sum((part.to(GPU) - rows).square().sum() for part, rows in zip(parts, expected, strict=True))
    return float((missed / sum(rows.square().sum() for rows in expected)).sqrt())


def sustained_seconds(call: Callable) -> float:
    """The median of five or more calls back to back, once the clocks have settled."""
    began, calls = time.perf_counter(), 0
    while time.perf_counter() - began < SETTLE_SECONDS:
        call()
        torch.cuda.synchronize()
        calls += 1
    events = [torch.cuda.Event(enable_timing=True) for _ in range(max(calls, 5) + 1)]
    for event in events:
        call()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(first.elapsed_time(second) for first, second in pairwise(events)) / 1000


def matmul_rate() -> float:
    a, b = torch.randn(2, MATMUL_SIDE, MATMUL_SIDE, device=GPU, dtype=torch.bfloat16)
    return 2 * MATMUL_SIDE**3 / sustained_seconds(lambda: a @ b)


def working_memory(call: Callable) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def release_memory() -> None:
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


_trial: Trial


def prepare(name: str, compiled: bool) -> None:
    global _trial
    _trial = Trial(name, compiled)


def measure() -> dict:
    with _trial.cache:
        return _trial.measure()
