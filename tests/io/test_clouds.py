"""Azure Blob Storage and Google Cloud Storage through their real clients, with emulators or written replies."""

import base64
import json
import os
import socket
import uuid

import aiohttp
import fsspec
import pytest

from pipeline.config.jobfile import load_job
from pipeline.driver import flow
from pipeline.errors import ConfigError, MmpipeError
from pipeline.io import remote, storage
from pipeline.runners import dataflow
from pipeline.sources import discover
from tests.io import test_storage as shared
from tests.sources.helpers import make_job
from tests.support import clouds
from tests.support.jobs import read_output, stand_in_job, write_shard
from tests.support.local import LocalRunner

pytestmark = [pytest.mark.long, pytest.mark.slow]


@pytest.fixture(scope="module")
def azurite():
    with clouds.azurite() as url:
        yield url


@pytest.fixture(scope="module")
def gcs():
    with clouds.gcs_emulator() as url:
        yield url


@pytest.fixture
def connect(monkeypatch):
    """Sets the environment for new clients, which do not pause between tries."""

    def connect(scheme, env):
        clouds.need({"az": "adlfs", "gs": "gcsfs"}[scheme])
        for name in [name for name in os.environ if name.startswith("AZURE_STORAGE_")]:
            monkeypatch.delenv(name)
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
        fsspec.get_filesystem_class(scheme).clear_instance_cache()
        if scheme == "az":
            monkeypatch.setattr("azure.storage.blob.aio.ExponentialRetry.get_backoff_time", lambda *_: 0)
        else:
            monkeypatch.setattr("gcsfs.retry.is_retriable", lambda error: False)
        return f"{scheme}://{clouds.BUCKET}/{uuid.uuid4().hex}"

    monkeypatch.setattr(remote, "FIRST_DELAY", 0)
    monkeypatch.setattr("aiohttp.connector.DefaultResolver", aiohttp.ThreadedResolver)  # aiodns has its own sockets
    return connect


@pytest.fixture(params=["az", "gs"])
def root(request, connect):
    if request.param == "az":
        return connect("az", clouds.azure_env(request.getfixturevalue("azurite")))
    return connect("gs", clouds.gcs_env(request.getfixturevalue("gcs")))


def test_files_are_written_listed_and_removed(root):
    shared.test_files_are_written_listed_and_removed(root)


def test_every_format_is_read(root):
    shared.test_every_format_is_read_from_storage(root)


@pytest.mark.parametrize("root", ["az"], indirect=True)
def test_exactly_one_rival_creates_a_file(root):
    shared.test_exactly_one_rival_creates_a_file(root)


def test_a_job_runs_and_a_rerun_answers_only_what_is_new(root, tmp_path, cheap_model, oracle):
    job = stand_in_job(tmp_path, cheap_model) | {"input": {"uri": f"{root}/in"}, "output": {"uri": f"{root}/out"}}
    for night, numbers in enumerate([[0, 1, 2], [2, 3]]):
        write_shard(tmp_path / "a.parquet", numbers)
        storage.write_bytes(f"{root}/in/{night}.parquet", (tmp_path / "a.parquet").read_bytes())
        with dataflow.in_process():
            flow.run(load_job(job, {}), LocalRunner())
        assert json.loads(storage.read_bytes(f"{root}/out/_summary.json"))["requests_generated"] == [3, 1][night]
    for name in storage.list_names(f"{root}/out"):
        storage.write_bytes(f"{tmp_path}/copy/{name}", storage.read_bytes(f"{root}/out/{name}"))
    rows = read_output(tmp_path / "copy")
    assert [row["number"] for row in rows] == [0, 1, 2, 2, 3]
    assert all(oracle.matches(row["caption"], row["number"]) for row in rows)


def test_a_file_that_goes_while_it_is_open_is_missing(root):
    storage.write_bytes(f"{root}/a", b"data")
    with storage.open_file(f"{root}/a") as file, pytest.raises(FileNotFoundError):
        storage.remove([f"{root}/a"])
        file.read()


def test_a_file_and_a_missing_bucket_hold_no_files(root):
    storage.write_bytes(f"{root}/a", b"data")
    assert storage.walk(f"{root}/a", lambda name: True) == {}
    with pytest.raises(ConfigError, match="matches no file"):
        discover(make_job(root.replace(clouds.BUCKET, "typo")).input)


def test_a_write_to_a_missing_container_says_so(connect, azurite):
    connect("az", clouds.azure_env(azurite))
    with pytest.raises(FileNotFoundError):
        storage.write_bytes("az://typo/a", b"data")


@pytest.mark.parametrize("pattern", ["", "a.tar", "*.tar", "**/*.tar", "{a,b}.tar"])
def test_a_wrong_azure_key_is_a_refusal(connect, azurite, pattern):
    root = connect("az", clouds.azure_env(azurite, base64.b64encode(b"wrong").decode()))
    with pytest.raises(ConfigError, match=r"cannot be read.*Authorization"):
        discover(make_job(f"{root}/{pattern}").input)


def test_an_azure_account_that_is_not_named_is_a_clear_error(connect):
    root = connect("az", {"AZURE_STORAGE_ANON": "true"})
    with pytest.raises(ConfigError, match="account_name"):
        discover(make_job(root).input)
    with pytest.raises(storage.StorageError, match="account_name"):
        storage.write_bytes(root, b"data")


@pytest.mark.parametrize(
    ("answer", "message", "exit_status"), [(socket.EAI_NONAME, "no such storage account", 2), (socket.EAI_AGAIN, "", 1)]
)
def test_an_unknown_azure_account_is_not_an_outage(connect, monkeypatch, answer, message, exit_status):
    def look_up(*_, **__):
        raise socket.gaierror(answer, "The name was not found")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    root = connect("az", clouds.azure_env("http://typo.blob.core.invalid"))
    with pytest.raises(MmpipeError, match=f"cannot be read.*{message}") as caught:
        discover(make_job(root).input)
    assert caught.value.exit_status == exit_status


@pytest.mark.parametrize("scheme", ["az", "gs"])
@pytest.mark.parametrize(("status", "exit_status"), [(401, 2), (403, 2), (429, 1), (502, 1), (503, 1)])
@pytest.mark.parametrize("pattern", ["a.tar", "*.tar", "**/*.tar"])
def test_a_refusal_is_told_from_an_outage(connect, web, scheme, status, exit_status, pattern):
    web.answer = lambda request: request.reply(status, b'{"error": {"code": %d, "message": "No."}}' % status)
    root = connect(scheme, clouds.gcs_env(web.url) if scheme == "gs" else clouds.azure_env(f"{web.url}/mmpipe"))
    with pytest.raises(MmpipeError, match="cannot be read") as caught:
        discover(make_job(f"{root}/{pattern}").input)
    assert caught.value.exit_status == exit_status


def test_gcs_is_asked_to_create_a_file_only_if_there_is_none(connect, web):
    web.answer = lambda request: request.reply(412) if request.command == "POST" else request.reply(200, b"a rival's")
    assert not storage.create_bytes(connect("gs", clouds.gcs_env(web.url)), b"mine")
    assert "ifGenerationMatch=0" in web.requests[0]


def test_these_tests_are_kept_on_loopback(only_loopback):
    with pytest.raises(PermissionError):
        socket.getaddrinfo("127.0.0.2", 80)
    with pytest.raises(PermissionError):
        read_output("nowhere://bucket/out")
    assert only_loopback == ["127.0.0.2", "nowhere://bucket/out"]
    only_loopback.clear()
