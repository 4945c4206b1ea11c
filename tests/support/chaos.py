"""Runs a job on a two-node Ray cluster while killing its parts at seeded moments.

A longer run than the tests make: python -m tests.support.chaos --rounds 8
"""

import argparse
import io
import json
import os
import random
import shutil
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.io import storage
from pipeline.stages import output
from pipeline.state.folder import StateFolder
from pipeline.state.lease import live_holder
from tests.support.jobs import run_command, save_job, stand_in_job, start_command, wait_for, write_shard

SHARDS = 12
FAULTS = ("driver", "encoder", "engine", "node")


@contextmanager
def two_nodes():
    """The head has no CPUs, so the worker node runs every task."""
    from ray.cluster_utils import Cluster

    head = {"num_cpus": 0, "object_store_memory": 1 << 28, "_system_config": {"health_check_period_ms": 1000}}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        add_worker(cluster)
        yield cluster
    finally:
        cluster.shutdown()


def add_worker(cluster):
    cluster.add_node(num_cpus=2, object_store_memory=1 << 28)


def read_rows(uri):
    """As a reader that knows nothing of mmpipe would: every file that does not start with an underscore."""
    names = [name for name in storage.list_names(uri) if not name.startswith("_")]
    parts = [pq.read_table(io.BytesIO(storage.read_bytes(storage.join(uri, name)))) for name in names]
    return sorted(pa.concat_tables(parts).to_pylist(), key=lambda row: row["row_id"]) if parts else []


class Chaos:
    def __init__(self, cluster, folder, model):
        self.cluster, self.folder = cluster, folder
        for shard in range(SHARDS):
            write_shard(folder / f"in/{shard}.parquet", list(range(40 * shard, 40 * shard + 60)))
        job = stand_in_job(folder, model, run={"lease_seconds": 0.6, "partition_rows": 400})
        self.job = save_job(folder, job)
        self.kills, self.tickets = Counter(), folder / "tickets"
        self.reference = self.finish(str(folder / "undisturbed"))

    def options(self):
        return {"env": os.environ | {"RAY_ADDRESS": self.cluster.address}}

    def finish(self, uri):
        result = run_command("run", self.job, "--output", uri, **self.options())
        assert result.returncode == 0, result.stderr
        assert output.SUCCESS in storage.list_names(uri)
        return read_rows(uri)

    def round(self, seed, uri, store=None):
        """One of each fault in a seeded order, then a writer's death, then a rerun that must match."""
        self.random, self.uri, self.store = random.Random(seed), uri, store
        faults = [*FAULTS, *(["store"] if store else [])]
        self.random.shuffle(faults)
        self.tickets.mkdir()  # the engine answers only what is let through, so the job outlasts the faults
        self.start()
        try:
            for fault in [*faults, "writer"]:
                getattr(self, f"kill_{fault}")()
                rows = [row["row_id"] for row in read_rows(uri)]
                assert len(rows) == len(set(rows))
            if self.random.random() < 0.5:
                self.kill_driver(restart=False)
            else:
                _, stderr = self.driver.communicate(timeout=300)
                assert self.driver.returncode == 0, stderr
        finally:
            self.driver.kill()
            self.driver.communicate()
            shutil.rmtree(self.tickets, ignore_errors=True)
        for row, expected in zip(self.finish(uri), self.reference, strict=True):
            answer, wanted = json.loads(row["caption"]), json.loads(expected["caption"])
            # A picture's embedding rounds differently in a different batch.
            assert answer == wanted | {"media": [pytest.approx(wanted["media"][0], abs=1e-3)]}
            assert row | {"caption": None} == expected | {"caption": None}

    def start(self):
        self.has_worked = False
        slow = ("--set", f"engine.args.tickets={self.tickets}", "--set", "engine.args.flush_seconds=0.5")
        self.driver = start_command("run", self.job, "--output", self.uri, *slow, **self.options())

    def wait(self, condition):
        def while_driver_lives():
            assert self.driver.poll() is None, self.driver.communicate()[1]
            return condition()

        return wait_for(while_driver_lives)

    def let_it_work(self):
        self.has_worked = True
        for ticket in range(self.random.randint(1, 60)):
            (self.tickets / str(ticket)).touch()
        self.wait(lambda: not any(self.tickets.iterdir()))
        time.sleep(self.random.uniform(0, 1))

    def workers(self, words):
        found = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                title = " ".join(process.cmdline())
                if title.startswith("ray::") and words in title:
                    found.append(process)
        return found

    def kill(self, kind, processes):
        assert processes
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.kills[kind] += 1

    def kill_driver(self, restart=True):
        if restart:
            self.let_it_work()
        self.kill("driver", [self.driver])
        self.driver.communicate()
        if restart:
            wait_for(lambda: not self.workers("MapWorker"))
            self.start()

    def kill_engine(self):
        self.let_it_work()
        self.kill("engine", self.wait(lambda: self.workers("EngineActor")))

    def kill_encoder(self):
        if self.has_worked:  # it may have done all its work by now: catch a new one
            self.kill_driver()
        self.wait(lambda: self.workers("EncoderActor") and not self.workers("EncoderActor)).__init__"))
        self.kill("encoder", self.workers("EncoderActor"))

    def kill_node(self):
        self.let_it_work()
        [node] = self.cluster.worker_nodes
        self.cluster.remove_node(node, allow_graceful=False)
        self.kills["node"] += 1
        add_worker(self.cluster)

    def kill_store(self):
        self.let_it_work()
        self.store.pause()
        try:
            time.sleep(self.random.uniform(5, 12))
        finally:
            self.store.resume()
        self.kills["store"] += 1

    def kill_writer(self):
        def writers():
            assembling = (live_holder(StateFolder(self.uri)) or {}).get("progress", "").startswith("assemble")
            return assembling and self.workers("_apply_step")

        self.tickets.rmdir()
        while (found := wait_for(lambda: writers() or self.driver.poll() is not None)) is True:
            _, stderr = self.driver.communicate()
            assert self.driver.returncode == 0, stderr
            # It ended before a writer was caught, so it gets its files to write again.
            storage.remove([storage.join(self.uri, name) for name in output.list_files(self.uri)[0]])
            self.start()
        self.kill("writer", found)


def main():
    import tests.conftest  # noqa: F401
    from tests.support.checkpoints import write_checkpoint
    from tests.support.s3 import s3_server

    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--seed", type=int, default=100)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, s3_server() as store:
        os.environ.update(store.env)
        folder = Path(scratch)
        model = write_checkpoint("smolvlm", folder / "model", cheap=True, dtype="float32")
        with two_nodes() as cluster:
            chaos = Chaos(cluster, folder, model)
            for seed in range(arguments.seed, arguments.seed + arguments.rounds):
                if seed % 2:
                    chaos.round(seed, f"{store.uri}/{seed}", store)
                else:
                    chaos.round(seed, str(folder / str(seed)))
                print(f"seed {seed}: equal after {chaos.kills.total()} faults in all: {dict(chaos.kills)}", flush=True)


if __name__ == "__main__":
    main()
