"""A download that ends early is a failure, and never a shorter file."""

import http.server
import threading

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from pipeline.errors import MmpipeError, ShardError
from pipeline.io import remote, storage
from pipeline.sources import discover
from pipeline.sources.discovery import files as listing
from tests.sources.helpers import Read, jsonl, key, make_job, png

ROWS = jsonl({"prompt": f"row {at:02d}"} for at in range(20)).encode()


class Handler(http.server.BaseHTTPRequestHandler):
    """Ends a body by closing the connection, as a proxy does when its source goes away."""

    def do_HEAD(self):
        self.send_response(self.server.status)
        if self.server.tells_size:
            self.send_header("Content-Length", len(ROWS))
        self.end_headers()

    def do_GET(self):
        self.send_response(self.server.status)
        self.end_headers()
        self.server.cuts -= 1
        self.wfile.write(ROWS[: self.server.sent] if self.server.cuts >= 0 else ROWS)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_DELAY", 0)


@pytest.fixture
def site(monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(status=200, tells_size=True, cuts=0, sent=0, url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("sent", "tells_size"), [(len(ROWS) * 3 // 4, True), (0, True), (0, False)])
def test_a_short_download_fails_its_shard(site, sent, tells_size):
    vars(site).update(sent=sent, tells_size=tells_size, cuts=1000)
    with pytest.raises(ShardError, match=r"a\.jsonl cannot be read.*download (ended|is empty)"):
        Read(f"{site.url}/a.jsonl")
    site.cuts = 2
    assert len(Read(f"{site.url}/a.jsonl").rows) == 20


@pytest.mark.parametrize("name", ["a.jsonl", "{000000..999998}.jsonl"])
@pytest.mark.parametrize(("status", "exit_status", "message"), [(503, 1, "503"), (404, 2, "no file|not exist")])
def test_a_server_that_is_down_is_not_a_missing_file(site, monkeypatch, name, status, exit_status, message):
    monkeypatch.setattr(listing, "MOST_MISSING", 20)
    site.status = status
    with pytest.raises(MmpipeError, match=message) as caught:
        discover(make_job(f"{site.url}/{name}").input)
    assert caught.value.exit_status == exit_status


class LossyStore(MemoryFileSystem):
    """Gives no more than the first `sent` bytes of a file, and cannot list the folder `closed`."""

    protocol = "lossy"
    sent = closed = None
    find = AbstractFileSystem.find

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("lossy:/"))

    def cat_file(self, path, start=None, end=None, **_):
        return self.store[self._strip_protocol(path)].getvalue()[: self.sent][start:end]

    def ls(self, path, *arguments, **options):
        if path.rpartition("/")[2] == self.closed:
            raise PermissionError(f"{path} is closed")
        return super().ls(path, *arguments, **options)

    def _open(self, path, mode="rb", **options):
        if mode == "rb":
            return AbstractBufferedFile(self, path, cache_type="none")
        return super()._open(path, mode, **options)


@pytest.fixture
def lossy(tmp_path):
    fsspec.register_implementation("lossy", LossyStore, clobber=True)
    return f"lossy://{tmp_path.name}"


@pytest.mark.parametrize("sent", [len(ROWS) * 3 // 4, 0])
def test_a_short_read_from_a_store_fails_its_shard(lossy, monkeypatch, sent):
    storage.write_bytes(f"{lossy}/a.jsonl", ROWS)
    assert len(Read(lossy).rows) == 20
    monkeypatch.setattr(LossyStore, "sent", sent)
    with pytest.raises(ShardError, match=f"download ended after {sent} of {len(ROWS)} bytes"):
        Read(lossy)


def test_a_short_picture_is_tried_again_and_a_short_caption_is_never_used(lossy, monkeypatch):
    storage.write_bytes(f"{lossy}/a.png", png(0))
    assert Read(lossy).keys == [[key(0)]]
    monkeypatch.setattr(LossyStore, "sent", 40)
    error = Read(lossy).rows[0]["error"]
    assert (error["code"], error["transient"]) == ("unreadable", True)
    storage.write_bytes(f"{lossy}/a.txt", b"a long caption " * 9)
    with pytest.raises(ShardError, match=r"a\.txt: the download ended"):
        Read(lossy)


def test_a_folder_that_a_store_cannot_list_is_not_an_empty_one(lossy, monkeypatch):
    for name in ("open/a.jsonl", "shut/b.jsonl"):
        storage.write_bytes(f"{lossy}/{name}", ROWS)
    monkeypatch.setattr(LossyStore, "closed", "shut")
    with pytest.raises(MmpipeError, match="shut is closed"):
        Read(lossy)
    assert len(Read(lossy, exclude=["shut"]).rows) == 20
