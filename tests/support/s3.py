"""A real SeaweedFS S3 server on loopback."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

import botocore.config
import botocore.exceptions
import botocore.session

ACCESS_KEY = "test-access-key"
SECRET_KEY = "test-secret-key-0123456789"
BUCKET = "mmpipe-test"


@dataclass
class S3Server:
    env: dict
    bucket: str
    process: subprocess.Popen

    @property
    def uri(self):
        return f"s3://{self.bucket}"

    def client(self):
        return botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.env["AWS_ENDPOINT_URL"],
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            config=botocore.config.Config(retries={"total_max_attempts": 1}, signature_version="s3v4", proxies={}),
        )

    def with_new_bucket(self):
        bucket = f"{BUCKET}-{uuid.uuid4().hex[:8]}"
        self.client().create_bucket(Bucket=bucket)
        return replace(self, bucket=bucket)

    def pause(self):
        """Requests hang until `resume`."""
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def s3_server():
    """Yields an S3Server with an empty bucket. The caller puts its `env` into the environment."""
    tools = Path(__file__).parents[2] / ".tools" / "bin"
    weed = shutil.which("weed") or shutil.which("weed", path=tools)
    if weed is None:
        raise RuntimeError("SeaweedFS is not installed: micromamba create -y -p .tools -c conda-forge seaweedfs")
    listeners = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(listeners, _free_ports(len(listeners)), strict=True))
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with tempfile.TemporaryDirectory(prefix="weed-") as folder, open(f"{folder}/log", "wb") as log:
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = {
            **ports,
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",  # skips the election
            "master.volumeSizeLimitMB": 256,
            "volume.max": 128,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": f"{folder}/filer.sock",
            "s3.localSocket": f"{folder}/s3.sock",
            "s3.config": f"{folder}/s3.json",
            "s3.port.iceberg": 0,
        }
        command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        clean = {"PATH": os.defpath, "HOME": folder, "TMPDIR": folder}
        process = subprocess.Popen(command, cwd=folder, env=clean, stdout=log, stderr=log)
        try:
            server = S3Server(env, BUCKET, process)
            _wait_until_writable(server, Path(folder, "log"))
            yield server
        finally:
            process.kill()
            process.wait()
            for port in ports.values():  # these ignore TMPDIR
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink(missing_ok=True)


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _wait_until_writable(server, log):
    client = server.client()
    deadline = time.monotonic() + 120
    while server.process.poll() is None and time.monotonic() < deadline:
        try:
            with contextlib.suppress(client.exceptions.BucketAlreadyExists, client.exceptions.BucketAlreadyOwnedByYou):
                client.create_bucket(Bucket=server.bucket)
            for _ in range(2):  # a new master lets one write through, then holds the rest for 15 seconds
                client.put_object(Bucket=server.bucket, Key="ready", Body=b"x" * 4096)
            client.delete_object(Bucket=server.bucket, Key="ready")
            return
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            time.sleep(0.2)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text(errors='replace')[-3000:]}")
