"""A soak: jobs on four Ray nodes and an S3 server, with faults in a seeded order, must end as a clean run does."""

import asyncio
import errno
import io
import json
import os
import random
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.io import storage
from pipeline.stages import output
from tests.support.jobs import save_job, stand_in_job, wait_for, write_shard
from tests.support.local import run_locally
from tests.support.nodes import head_node
from tests.support.relay import relay_to
from tests.support.stand_in import StandIn, requests_seen

SHAPES = ({"cpus": 2}, {"gpus": 2}, {"gpus": 1})
STORE_FAULTS = ("outage", "lost_reply", "throttle", "full_disk")


def read_rows(uri):
    """As a reader that knows nothing of mmpipe would: every file that does not start with an underscore."""
    names = [name for name in storage.list_names(uri) if not name.startswith("_")]
    parts = [pq.read_table(io.BytesIO(storage.read_bytes(storage.join(uri, name)))) for name in names]
    return sorted(pa.concat_tables(parts).to_pylist(), key=lambda row: row["row_id"]) if parts else []


class Paced(StandIn):
    """It follows two files in the folder `engine.args.signals`, `slow` and `full`. It notes each refused write."""

    async def start(self):
        await super().start()
        self.signals, fsync = Path(self.args["signals"]), os.fsync

        def fsync_unless_full(descriptor):
            if (self.signals / "full").exists():
                (self.signals / "refused").touch()
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            fsync(descriptor)

        os.fsync = fsync_unless_full

    async def generate(self, prompt, sampling):
        if (self.signals / "slow").exists():
            await asyncio.sleep(1)
        return await super().generate(prompt, sampling)


class Finished(Exception):
    """The job ended before the next fault could strike."""


@contextmanager
def soak(folder, model, store, shards):
    """Each shard has 60 rows, of which 20 repeat pictures of the one before. The clean run takes one process."""
    for shard in range(shards):
        write_shard(folder / "shard.parquet", list(range(40 * shard, 40 * shard + 60)))
        storage.write_bytes(f"{store.uri}/{folder.name}/{shard}.parquet", (folder / "shard.parquet").read_bytes())
    # Short queues keep every stage at work to the end, and small partitions make it shuffle.
    run = {"lease_seconds": 6, "partition_rows": 400, "wave_shards": 4, "queue_mib": 2}
    arguments = {"capacity": 4, "flush_seconds": 0.5, "signals": str(folder)}
    engine = {"backend": f"{__name__}:Paced", "replicas": [1, 2], "queue_mib": 64, "args": arguments}
    sections = {"input": {"uri": f"{store.uri}/{folder.name}"}, "encoder": {"mode": "pool"}}
    _, reference = run_locally(stand_in_job(folder, model, **sections))
    job = save_job(folder, stand_in_job(folder, model, run=run, engine=engine, **sections))
    with relay_to(store.env["AWS_ENDPOINT_URL"]) as relay, head_node({"AWS_ENDPOINT_URL": relay.url}) as nodes:
        yield Soak(nodes, relay, folder, job, sorted(reference, key=lambda row: row["row_id"]))


class Soak:
    """It plays the operator too, who runs a failed job again. Only a failing store or disk may fail one."""

    def __init__(self, nodes, relay, folder, job, reference):
        self.nodes, self.relay, self.folder, self.job = nodes, relay, folder, job
        self.workers = [nodes.add(**shape) for shape in SHAPES]
        self.jobs, self.reference = 0, reference

    def clean_run(self, uri):
        self.cost = Counter()
        self.begin(uri)
        with self.driver:
            self.driver.finish()
        self.check()
        return dict(self.cost)

    def run(self, seed, faults, root):
        """Strike that many times with each kind of fault, in as many jobs as it takes. Returns what that cost.

        The store's faults go on beside the kills, so they also meet a job that is recovering from one.
        """
        self.random, self.cost, self.started = random.Random(seed), Counter(), time.monotonic()
        order = self.random.sample(list(faults), sum(faults.values()), counts=faults.values())
        kills = [fault for fault in order if fault not in STORE_FAULTS]
        self.store_faults = self.fail_store([fault for fault in order if fault in STORE_FAULTS], random.Random(seed))
        while self.cost["faults"] < len(order):
            (self.folder / "slow").touch()
            self.begin(f"{root}/{self.jobs}")
            with ExitStack() as stack, suppress(Finished):
                stack.callback(lambda: self.driver.kill())
                while kills:
                    pause = time.monotonic() + self.random.uniform(0, 0.4)
                    self.wait(lambda pause=pause: time.monotonic() > pause)
                    getattr(self, kills[-1])()
                    self.note(kills.pop())
                self.wait(lambda: self.cost["faults"] == len(order))
                (self.folder / "slow").unlink()
                self.wait(lambda: False)
            self.check()
            self.replace_nodes()
        return dict(self.cost, seconds=round(time.monotonic() - self.started))

    def note(self, fault):
        """A fault waits for its victim, so each one that counts has hit something."""
        self.cost["faults"] += 1
        print(f"{time.monotonic() - self.started:.0f} s: fault {self.cost['faults']}, {fault}", flush=True)

    def begin(self, uri):
        self.jobs += 1
        self.uri, self.log = uri, self.folder / f"seen-{self.jobs}"
        self.start()

    def start(self):
        self.may_fail, self.answered = bool(self.relay.fault), len(requests_seen(self.log))
        self.driver = self.nodes.drive(self.job, {"output.uri": self.uri, "engine.args.log": self.log})

    def check(self):
        assert output.SUCCESS in storage.list_names(self.uri)
        for row, expected in zip(read_rows(self.uri), self.reference, strict=True):
            assert row | {"caption": None} == expected | {"caption": None}
            answer, wanted = json.loads(row["caption"]), json.loads(expected["caption"])
            # A picture's embedding rounds differently in a different batch.
            assert answer == wanted | {"media": [pytest.approx(wanted["media"][0], abs=1e-3)]}
        seen = requests_seen(self.log)
        self.cost.update(jobs=1, requests=len(set(seen)), requests_redone=len(seen) - len(set(seen)))
        self.cost.update(engine_loads=len(list(self.log.iterdir())))

    def wait(self, condition):
        def keeping_it_running():
            next(self.store_faults, None)
            if (status := self.driver.poll()) == 0:
                raise Finished
            if status is not None:
                assert status == 1 and self.may_fail and "Traceback" not in self.driver.said, self.driver.said
                print(self.driver.said.splitlines()[-1], flush=True)
                self.cost["failed_runs"] += 1
                self.run_again()
            return condition()

        return wait_for(keeping_it_running, 300)

    def run_again(self):
        rows = [row["row_id"] for row in read_rows(self.uri)]
        assert len(rows) == len(set(rows))
        self.start()

    def let_it_work(self):
        """Without answers between them, the heavy faults would all meet a job that is starting."""
        self.wait(lambda: len(requests_seen(self.log)) > self.answered)
        self.answered = len(requests_seen(self.log))

    def kill_one(self, find):
        def kill():
            with suppress(psutil.NoSuchProcess):
                if found := find():
                    self.random.choice(found).kill()
                    return True

        self.wait(kill)

    def fail_store(self, faults, chance):
        """It takes a step whenever the soak waits. A full disk is both the nodes' and the store's."""
        full, refused = self.folder / "full", self.folder / "refused"
        for fault in faults:
            yield from _for(chance.uniform(0.2, 1))
            self.relay.hits, self.relay.fault = 0, fault
            if fault == "full_disk":
                full.touch()
            while not (self.relay.hits or refused.exists()):
                yield
            self.may_fail = True
            yield from _for(chance.uniform(0, 0.5))
            self.relay.fault = None
            full.unlink(missing_ok=True)
            refused.unlink(missing_ok=True)
            self.note(fault)

    def replace_nodes(self):
        self.workers = [node or self.nodes.add(**shape) for node, shape in zip(self.workers, SHAPES, strict=True)]

    def kill_driver(self):
        self.let_it_work()
        self.driver.kill()
        self.run_again()

    def kill_engine(self):
        """One that has answered something. A request that meets death after death is rightly taken for the cause."""

        def at_work():
            pids = {int(file.name.partition(".")[0]) for file in self.log.glob("*") if file.stat().st_size}
            return [process for process in self.nodes.workers("EngineActor") if process.pid in pids]

        self.kill_one(at_work)

    def kill_encoder(self):
        self.let_it_work()
        self.kill_one(lambda: self.nodes.workers("EncoderActor"))

    def kill_task(self):
        """One that indexes, groups, reads, resizes or writes."""
        self.kill_one(lambda: self.nodes.workers("ray::MapBatches"))

    def replace_node(self):
        self.lose_node(range(len(SHAPES)))
        self.replace_nodes()

    def lose_node(self, among=(1, 2)):
        """Nothing takes its place until the next node is lost, or the job ends."""
        self.let_it_work()
        self.replace_nodes()
        lost = self.random.choice(among)
        self.nodes.lose(self.workers[lost])
        self.workers[lost] = None


def _for(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        yield
