"""Against a real Ray Client server."""

import subprocess
import sys

import pytest
import ray

import pipeline
from pipeline.errors import ConfigError
from tests.support.jobs import run_command, save_job, stand_in_job, write_shard
from tests.support.nodes import free_port, head_node

pytestmark = [pytest.mark.ray, pytest.mark.long]


def test_a_command_and_a_notebook_are_told_to_submit_the_job(tmp_path, cheap_model, monkeypatch):
    write_shard(tmp_path / "in/0.parquet", [0])
    job, port = save_job(tmp_path, stand_in_job(tmp_path, cheap_model)), free_port()
    with head_node() as nodes:
        # Without the proxy that a head puts before it, whose fork can crash while gRPC's threads are busy.
        flags = ["--mode=legacy", f"--address={nodes.address}", "--host=127.0.0.1", f"--port={port}"]
        server = subprocess.Popen([sys.executable, "-m", "ray.util.client.server", *flags])
        try:
            with ray.init(f"ray://127.0.0.1:{port}"), pytest.raises(ConfigError, match="ray job submit"):
                pipeline.ask(None, job=job)
            monkeypatch.setenv("RAY_ADDRESS", f"ray://127.0.0.1:{port}")
            refused = run_command("run", job)
        finally:
            server.kill()
            server.wait()
    assert refused.returncode == 2 and "ray job submit" in refused.stderr
