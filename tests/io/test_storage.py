import datetime
import json
import os
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from pipeline.errors import ConfigError, MmpipeError, ShardError
from pipeline.io import storage
from pipeline.sources import discover
from pipeline.stages.scan import scan_shard
from tests.sources.helpers import Read, jsonl, key, make_job, parquet, png, tar, write
from tests.support.s3 import ACCESS_KEY, SECRET_KEY


@pytest.fixture
def bucket(server, monkeypatch):
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    return f"{server.uri}/{uuid.uuid4().hex}"


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.s3)])
def root(request, tmp_path):
    return str(tmp_path) if request.param == "local" else request.getfixturevalue("bucket")


def test_files_are_written_listed_and_removed(root):
    folder = storage.join(root, "a b")
    assert storage.list_names(folder) == []
    for name in ("x[1]", "y", "_SUCCESS", "_1.tmp", "deep/z*"):
        storage.write_bytes(storage.join(folder, name), b"old")
    storage.write_bytes(storage.join(folder + "2", "w"), b"")
    storage.write_bytes(storage.join(folder, "y"), b"new")
    assert storage.list_names(folder) == ["_SUCCESS", "x[1]", "y"]
    assert storage.read_bytes(storage.join(folder, "y")) == b"new"
    storage.remove(storage.join(folder, name) for name in ("x[1]", "absent"))
    assert storage.list_names(folder) == ["_SUCCESS", "y"]
    storage.remove_tree(folder)
    storage.remove_tree(folder)
    assert list(storage.walk(root, lambda name: True)) == ["a b2/w"]
    assert storage.read_head(storage.join(root, "a b2/w"), 9) == b""
    for read in (storage.read_bytes, storage.open_file, storage.describe):
        with pytest.raises(FileNotFoundError):
            read(storage.join(folder, "y"))


def test_exactly_one_rival_creates_a_file(root):
    uri = storage.join(root, "lease")
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda rival: storage.create_bytes(uri, b"%d" % rival), range(8)))
    assert sum(won) == 1
    assert storage.read_bytes(uri) == b"%d" % won.index(True)


def test_every_format_is_read_from_storage(root):
    files = {
        "tables/a.parquet": parquet({"image": [png(0), png(1)]}),
        "tables/b.jsonl": jsonl([{"image": "../photos/2.png"}, {"image": f"{root}/photos/3.png"}]).encode(),
        "tables/c.tar": tar([("0.png", png(4)), ("1.png", png(5))]),
        "tables/d.tgz": tar([("0.png", png(6))], "w:gz"),
        "photos/2.png": png(2),
        "photos/2.txt": b"Two",
        "photos/3.png": png(3),
    }
    for name, data in files.items():
        storage.write_bytes(storage.join(root, name), data)
    assert Read(root).fetch() == [[png(seed)] for seed in range(7)]
    assert Read(f"{root}/tables/*.jsonl").codes == ["not_allowed"] * 2
    photos = Read(f"{root}/photos/")
    assert (photos.fetch(), photos.column("caption")) == ([[png(2)], [png(3)]], ["Two", None])
    with storage.open_file(f"{root}/tables/a.parquet") as file:
        assert pq.ParquetFile(file).metadata.num_rows == 2


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def full(handle):
        raise OSError(28, "No space left on device")

    path = write(tmp_path / "a", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        storage.write_bytes(str(path), b"new")
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("a", b"old")]


@pytest.mark.s3
def test_another_writers_changes_are_seen_at_once(server, bucket):
    storage.write_bytes(f"{bucket}/a.jsonl", b'{"n": 1}')
    config = make_job(bucket).input
    (before,) = discover(config)
    for name in ("a", "b"):
        server.client().put_object(Bucket=server.bucket, Key=f"{bucket[-32:]}/{name}.jsonl", Body=b'{"n": 2}')
    assert storage.list_names(bucket) == ["a.jsonl", "b.jsonl"]
    assert discover(config)[0].version != before.version


@pytest.mark.s3
def test_a_stalled_server_is_waited_for(server, bucket):
    storage.write_bytes(f"{bucket}/a", b"kept")
    server.pause()
    threading.Timer(1, server.resume).start()
    assert storage.read_bytes(f"{bucket}/a") == b"kept"


@pytest.mark.s3
@pytest.mark.parametrize("pattern", ["", "a.tar", "*/*.tar"])
def test_wrong_credentials_are_a_clear_error(bucket, monkeypatch, pattern):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(ConfigError, match="cannot be read") as caught:
        discover(make_job(f"{bucket}/{pattern}").input)
    assert "wrong-secret" not in str(caught.value)


@pytest.mark.s3
def test_expiring_credentials_are_refreshed(bucket, monkeypatch, tmp_path):
    def issue(secret):
        soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=2)
        grant = {"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": secret, "Expiration": soon.isoformat()}
        write(tmp_path / "grant", json.dumps(grant))

    storage.write_bytes(f"{bucket}/a", b"kept")
    config = write(tmp_path / "config", f"[default]\ncredential_process = cat {tmp_path}/grant\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    issue("revoked")
    with pytest.raises(storage.StorageError):
        storage.read_bytes(f"{bucket}/a")
    issue(SECRET_KEY)
    assert storage.read_bytes(f"{bucket}/a") == b"kept"


class FlakyStore(MemoryFileSystem):
    protocol = "flaky"
    faults = 0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky:/"))

    def info(self, path, **options):
        self._trip()
        return super().info(path, **options)

    def _open(self, path, *arguments, **options):
        self._trip()
        return super()._open(path, *arguments, **options)

    def _trip(self):
        if FlakyStore.faults:
            FlakyStore.faults -= 1
            raise ConnectionResetError("reset at https://store.invalid/a?sig=SECRET")


def test_temporary_failures_are_retried_and_lasting_ones_fail_the_shard(monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    fsspec.register_implementation("flaky", FlakyStore, clobber=True)
    storage.write_bytes("flaky://data/a.parquet", parquet({"image": [png(0)]}))
    job = make_job("flaky://data/a.parquet")
    monkeypatch.setattr(FlakyStore, "faults", 3)
    (shard,) = discover(job.input)
    assert len(waits) == 3
    assert waits[0] < waits[2]
    FlakyStore.faults = 4
    with pytest.raises(ShardError, match="reset") as caught:
        scan_shard(shard, job)
    assert "SECRET" not in str(caught.value)
    assert scan_shard(shard, job).table["media"][0][0]["key"].as_py() == key(0)
    FlakyStore.faults = 4
    with pytest.raises(MmpipeError) as caught:
        discover(job.input)
    assert caught.value.exit_status == 1


@pytest.mark.parametrize(
    ("uri", "hint"),
    [
        ("gs://b/a", "pip install gcsfs"),
        ("az://b/a", "pip install adlfs"),
        ("s4://b/a", "not a known"),
        ("s3://key:hunter2@b/a", "AWS_ACCESS_KEY_ID"),
    ],
)
def test_a_store_that_cannot_be_used_says_what_to_do(monkeypatch, uri, hint):
    for name in ("gs", "az"):  # fsspec remembers the classes that other tests have imported
        monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, name, raising=False)
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.setitem(sys.modules, "adlfs", None)
    with pytest.raises(ConfigError, match=hint) as caught:
        discover(make_job(uri).input)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("GET 'https://u:p/w@host/a?X-Sig=1&b=2' failed", "GET 'https://host/a' failed"),
        ("https://token@host/a", "https://host/a"),
        ("http://host:80/logo@2x.png", None),
        ("abfs://container@account.example/part-?.parquet", None),
    ],
)
def test_redact(text, expected):
    assert storage.redact(text) == (expected or text)
