"""Azure's and Google's stores on loopback: their emulators, and the settings that point clients at them."""

import base64
import contextlib
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.jobs import wait_for
from tests.support.s3 import _free_ports

ACCOUNT = "mmpipe"
KEY = base64.b64encode(b"test-account-key").decode()
BUCKET = "mmpipe-test"


def azure_env(url, key=KEY, account=ACCOUNT):
    parts = {"DefaultEndpointsProtocol": "http", "AccountName": account, "AccountKey": key, "BlobEndpoint": url}
    return {"AZURE_STORAGE_CONNECTION_STRING": ";".join(map("=".join, parts.items())), "no_proxy": "127.0.0.1"}


def gcs_env(url):
    return {"STORAGE_EMULATOR_HOST": url, "no_proxy": "127.0.0.1"}


def need(name, found=None):
    if not (found or importlib.util.find_spec(name)):
        stop = pytest.fail if os.getenv("MMPIPE_CI") else pytest.skip
        stop(f"{name} is not installed; .ci/run shows how to install it")


@contextlib.contextmanager
def azurite():
    """Yields the address of an account with one empty container."""
    tools = os.pathsep.join([os.environ["PATH"], str(Path(__file__).parents[2] / ".tools/bin")])
    need("azurite", program := shutil.which("azurite-blob", path=tools))
    need("adlfs")
    from azure.storage.blob import BlobServiceClient

    (port,) = _free_ports(1)
    flags = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), *flags]
    with _running(command, port, {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}):
        url = f"http://127.0.0.1:{port}/{ACCOUNT}"
        credential = {"account_name": ACCOUNT, "account_key": KEY}
        BlobServiceClient(url, credential, use_env_settings=False).create_container(BUCKET)
        yield url


@contextlib.contextmanager
def gcs_emulator():
    """Yields the address of a store with one empty bucket. It checks neither credentials nor preconditions."""
    need("gcp_storage_emulator")
    need("gcsfs")
    (port,) = _free_ports(1)
    options = ["--host", "127.0.0.1", "--port", str(port), "--in-memory", "--quiet", "--default-bucket", BUCKET]
    with _running([sys.executable, "-m", "gcp_storage_emulator", "start", *options], port, {}):
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def _running(command, port, env):
    def is_listening():
        assert process.poll() is None, f"{command[0]} ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen(command, cwd=folder, env=os.environ | env, stdout=subprocess.DEVNULL)
        try:
            wait_for(is_listening)
            yield
        finally:
            process.kill()
            process.wait()
