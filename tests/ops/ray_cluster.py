"""A head and workers on loopback, from environments in which mmpipe is not installed."""

import contextlib
import json
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray.job_submission import JobSubmissionClient
from ray.util.state import list_nodes

from pipeline.config.nodes import ROLE_LABEL
from tests.ops.support import BarePython, free_ports, program, run
from tests.support.jobs import wait_for


class RayCluster:
    """The head has neither CPUs nor vLLM."""

    def __init__(self, folder):
        self.head_python, self.worker_python = BarePython(folder / "head", ("vllm",)), BarePython(folder / "worker")
        self.port, self.dashboard_port, self.metrics_port = free_ports(3)
        self.url = f"http://127.0.0.1:{self.dashboard_port}"

    @contextlib.contextmanager
    def head(self):
        def arguments(options):
            options |= {"port": self.port, "dashboard_port": self.dashboard_port, "dashboard_host": "127.0.0.1"}
            options |= {"metrics_export_port": self.metrics_port, "ray_client_server_port": free_ports(1)[0]}
            options |= {"num_cpus": 0, "num_gpus": 0, "labels": f"{ROLE_LABEL}=head"}
            flags = (f"--{name.replace('_', '-')}={value}" for name, value in options.items())
            return ["-m", "ray.scripts.scripts", "start", "--head", "--block", "--disable-usage-stats", *flags]

        assert run(program("ray"), "get-auth-token", "--generate").returncode == 0  # as a bare ray.init() does
        with _node(self.head_python, arguments):
            self.client = JobSubmissionClient(self.url)
            yield

    @contextlib.contextmanager
    def worker(self, cpus, gpus=0, labels=None):
        own = {"gcs_address": f"127.0.0.1:{self.port}", "num_cpus": cpus, "num_gpus": gpus, "labels": labels}
        script, before = Path(__file__).with_name("worker.py"), self._nodes()
        with _node(self.worker_python, lambda options: ["-P", script, json.dumps(options | own)]):
            yield
        wait_for(lambda: self._nodes() == before)

    def job(self, verb, *arguments, **options):
        return run(program("ray"), "job", verb, "--address", self.url, *arguments, **options)

    def metrics(self):
        """Ours, by name and queue."""
        url = f"http://127.0.0.1:{self.metrics_port}/metrics"
        request = urllib.request.Request(url, headers=get_auth_headers_if_auth_enabled({}))
        with urllib.request.urlopen(request, timeout=30) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = (sample for family in families if family.name.startswith("ray_mmpipe_") for sample in family.samples)
        return {sample.name.removeprefix("ray_mmpipe_") + _queue(sample): sample for sample in samples}

    def _nodes(self):
        return sum(node.state == "ALIVE" for node in list_nodes(self.url))


def _queue(sample):
    return f":{sample.labels['queue']}" if sample.labels.get("queue") else ""


@contextlib.contextmanager
def _node(python, arguments):
    # Each node has its own folder, as on its own machine. Its sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        options = {"node_ip_address": "127.0.0.1", "temp_dir": folder, "object_store_memory": 1 << 28}
        options |= {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": free_ports(1)[0]}
        environ = python.environ | {"RAY_metrics_report_interval_ms": "1000", "PYTHONUNBUFFERED": "1"}
        log = Path(folder, "log")
        with log.open("wb") as file:
            command = [python.python, *arguments(options)]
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
