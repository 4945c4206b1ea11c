"""Nodes started by `ray start` on loopback, from environments in which mmpipe is not installed."""

import contextlib
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families
from ray.job_submission import JobSubmissionClient
from ray.util.state import list_nodes

from tests.ops.support import BarePython, free_ports, program, run
from tests.support.jobs import wait_for


class RayCluster:
    """The head has neither CPUs nor vLLM."""

    def __init__(self, folder):
        self.head_python, self.worker_python = BarePython(folder / "head", ("vllm",)), BarePython(folder / "worker")
        self.port, self.dashboard_port, self.metrics_port = free_ports(3)
        self.url = f"http://127.0.0.1:{self.dashboard_port}"

    @contextlib.contextmanager
    def head(self, *flags):
        ports = {"port": self.port, "dashboard-port": self.dashboard_port, "metrics-export-port": self.metrics_port}
        ports["ray-client-server-port"] = free_ports(1)[0]
        flags += ("--head", "--dashboard-host=127.0.0.1", *(f"--{name}={port}" for name, port in ports.items()))
        assert run(program("ray"), "get-auth-token", "--generate").returncode == 0  # as a bare ray.init() does
        with _node(self.head_python, flags):
            self.client = JobSubmissionClient(self.url)
            yield

    @contextlib.contextmanager
    def worker(self, *flags):
        before = self._nodes()
        with _node(self.worker_python, (f"--address=127.0.0.1:{self.port}", *flags)):
            yield
        wait_for(lambda: self._nodes() == before)

    def job(self, verb, *arguments, **options):
        return run(program("ray"), "job", verb, "--address", self.url, *arguments, **options)

    def metrics(self):
        """Ours, by name and queue."""
        with urllib.request.urlopen(f"http://127.0.0.1:{self.metrics_port}/metrics", timeout=30) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = (sample for family in families if family.name.startswith("ray_mmpipe_") for sample in family.samples)
        return {sample.name.removeprefix("ray_mmpipe_") + _queue(sample): sample for sample in samples}

    def _nodes(self):
        return len(list_nodes(self.url, filters=[("state", "=", "ALIVE")]))


def _queue(sample):
    return f":{sample.labels['queue']}" if sample.labels.get("queue") else ""


@contextlib.contextmanager
def _node(python, flags):
    # Each node has its own folder, as on its own machine. Its sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        shared = ["--block", "--node-ip-address=127.0.0.1", f"--temp-dir={folder}", "--disable-usage-stats"]
        shared += [f"--object-store-memory={1 << 28}", "--min-worker-port=0", "--max-worker-port=0"]
        shared += [f"--dashboard-agent-listen-port={free_ports(1)[0]}"]
        environ = python.environ | {"RAY_metrics_report_interval_ms": "1000", "PYTHONUNBUFFERED": "1"}
        log = Path(folder, "log")
        with log.open("wb") as file:
            command = [python.python, "-m", "ray.scripts.scripts", "start", *shared, *flags]
            node = psutil.Popen(command, cwd=folder, env=environ, stdout=file, stderr=subprocess.STDOUT)
        try:
            wait_for(lambda: node.poll() is not None or "Ray runtime started" in log.read_text())
            assert node.poll() is None, log.read_text()
            yield
        finally:
            processes = [node, *node.children(recursive=True)] if node.poll() is None else []
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    if process is node or process.name() == "raylet":
                        process.terminate()  # so that the head hears of it
            psutil.wait_procs(processes[:1], timeout=5)
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            node.wait()
