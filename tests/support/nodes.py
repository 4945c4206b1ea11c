"""Real Ray nodes on this machine, whose GPUs are only numbers. Run as a module, this is `mmpipe` for such nodes."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil

from pipeline.config.nodes import NODE_SETTINGS, ROLE_LABEL

STORE_BYTES = 1 << 28
# A node that has gone is given up after three seconds instead of a minute.
QUICK = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 3}
# All nodes share a few cores, where workers at Ray's low priority would starve behind every loop that polls.
SHARED_CORES = {"RAY_worker_niceness": "0"}


class Driver(subprocess.Popen):
    """`mmpipe run`, with what it says in a file beside the job."""

    def __init__(self, job, settings, environment):
        flags = [f"--set={key}={value}" for key, value in settings.items()]
        with tempfile.NamedTemporaryFile(dir=job.parent, prefix="said-", delete=False) as said:
            command = [sys.executable, "-m", __name__, "run", job, *flags]
            super().__init__(command, stdout=said, stderr=said, env=os.environ | environment)
        self._said = Path(said.name)

    @property
    def said(self):
        return self._said.read_text()

    def finish(self, status=0):
        assert self.wait(300) == status, self.said

    def kill(self):
        super().kill()
        self.wait()

    def __exit__(self, *_):
        self.kill()


class Nodes:
    def __init__(self, cluster, environment):
        self.cluster, self.address, self.environment = cluster, cluster.address, environment

    def add(self, gpus=0, cpus=0, role=None):
        options = {"labels": {ROLE_LABEL: role} if role else {}, "env_vars": self.environment}
        return self.cluster.add_node(num_cpus=cpus, num_gpus=gpus, object_store_memory=STORE_BYTES, **options)

    def drive(self, job, settings):
        return Driver(job, settings, self.environment | {"RAY_ADDRESS": self.address})

    def lose(self, node):
        """All its processes end at once, as when a spot machine is taken."""
        workers = self.processes(node)
        self.cluster.remove_node(node, allow_graceful=False)
        _kill(workers)

    def processes(self, node):
        return psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True)

    def workers(self, words, node=None):
        """Those whose title holds the words."""
        found = []
        for each in [node] if node else self.cluster.worker_nodes:
            for process in self.processes(each):
                with suppress(psutil.Error):
                    title = " ".join(process.cmdline())
                    if title.startswith("ray::") and words in title:
                        found.append(process)
        return found


@contextmanager
def head_node(environment=None, **more):
    """It runs no stage. The variables are for every node and driver."""
    from ray._common.utils import reset_ray_address
    from ray.cluster_utils import Cluster

    environment = NODE_SETTINGS | SHARED_CORES | (environment or {})
    options = {"num_cpus": 0, "object_store_memory": STORE_BYTES, "labels": {ROLE_LABEL: "head"}}
    options |= {"include_dashboard": False, "env_vars": environment, "_system_config": QUICK}
    cluster = Cluster(True, head_node_args=options | more)
    reset_ray_address()  # or a test that is killed leaves it for the next `ray.init()` on this machine to join
    try:
        yield Nodes(cluster, environment)
    finally:
        cluster.shutdown()


@contextmanager
def autoscaling(folder, groups):
    """Ray's own autoscaler, which starts its nodes on this machine. A group is its resources and its most nodes.

    Ray's AutoscalingCluster does the same, but stops every Ray on the machine, and needs a file that its wheel lacks.
    """
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider

    port = free_port()
    provider = {"type": "external", "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider"}
    provider |= {"gcs_address": f"127.0.0.1:{port}", "disable_node_updaters": True, "launch_multiple": True}
    types = {
        name: {"resources": resources | {"object_store_memory": STORE_BYTES}, "max_workers": most, "node_config": {}}
        for name, (resources, most) in (groups | {"ray.head.default": ({"CPU": 0}, 0)}).items()
    }
    config = {"cluster_name": "test", "provider": provider, "available_node_types": types, "max_workers": 10}
    config |= {
        "head_node_type": "ray.head.default",
        "idle_timeout_minutes": 5,
        "file_mounts": {},
        "cluster_synced_files": [],
    }
    config |= {f"{part}setup_commands": [] for part in ("", "head_", "worker_")}
    (folder / "autoscaler.json").write_text(json.dumps(config))
    variables = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    variables |= NODE_SETTINGS | SHARED_CORES
    as_head = dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), FAKE_HEAD_NODE_ID)
    options = {"autoscaling_config": str(folder / "autoscaler.json"), "gcs_server_port": port}
    with mock.patch.dict(os.environ, variables | as_head), head_node(**options) as nodes:
        for name in as_head:
            del os.environ[name]
        monitor = psutil.Process(nodes.cluster.head_node.all_processes["monitor"][0].process.pid)
        try:
            yield nodes
        finally:
            monitor.suspend()
            _kill([*monitor.children(recursive=True), monitor])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def _kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def start_encoder_on_the_cpu(resolved, placement, coordinator):
    from pipeline.runners import wiring

    on_cpu = replace(placement, device="cpu", encoders=replace(placement.encoders, memory=None))
    return wiring._start_encoder(resolved, on_cpu, coordinator)


def held_at(gate, fetch):
    """While that folder exists, each reader leaves a file in it and waits."""

    def held(block, reader):
        with suppress(FileNotFoundError):
            (gate / uuid.uuid4().hex).touch()
        while gate.exists():
            time.sleep(0.1)
        yield from fetch(block, reader)

    return held


if __name__ == "__main__":
    from pipeline.cli import main
    from pipeline.models.base import Family
    from pipeline.runners import wiring
    from tests.support import nodes

    # Encoders take GPUs from Ray but compute on the CPU, and a tiny model divides among any number of ranks.
    wiring._start_encoder = nodes.start_encoder_on_the_cpu
    Family.check_parallel = lambda *_: None
    if (gate := Path(sys.argv[2]).with_name("readers")).exists():
        wiring._fetch = nodes.held_at(gate, wiring._fetch)
    sys.exit(main())
