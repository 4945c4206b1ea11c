import http.server
import threading
import time
from collections import Counter

import pytest

from pipeline.sources.rows import web
from tests.sources.helpers import Read, jsonl, key, png, tar, write


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        server = self.server
        _, route, argument = self.path.removeprefix(server.url).partition("?")[0].split("/", 2)
        server.hits[route] += 1
        server.times.append(time.monotonic())
        if route == "status" or (route == "busy" and server.hits[route] == 1):
            return self.reply(429 if route == "busy" else int(argument), b"", {"Retry-After": server.retry_after})
        if route == "to":
            return self.reply(302, b"", {"Location": server.redirect})
        if route in ("endless", "drip", "cut"):
            return self.stream(route)
        if route == "together":
            with server.lock:
                server.active += 1
                server.most = max(server.most, server.active)
            server.barrier.wait(20)
            with server.lock:
                server.active -= 1
        return self.reply(200, tar([("0.png", png(0))]) if route == "shard" else png(int(argument) + server.shift))

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def stream(self, route):
        self.close_connection = True
        self.send_response(200)
        if route == "cut":
            self.send_header("Content-Length", 999)
        self.end_headers()
        try:
            while self.wfile.write(bytes(4096 if route == "endless" else 1)) and route != "cut":
                time.sleep(0.02 if route == "drip" else 0)
        except OSError:
            pass

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(web, "FIRST_DELAY", 0.01)
    monkeypatch.setattr(web, "_quiet_until", {})
    for name in ("http_proxy", "HTTP_PROXY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(hits=Counter(), times=[], shift=0, retry_after=0, active=0, most=0, lock=threading.Lock())
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def read(tmp_path, server):
    def read(*paths, overrides=None, allow_hosts="127.0.0.1", **settings):
        rows = [{"image": server.url + path if path.startswith("/") else path} for path in paths]
        path = write(tmp_path / "a.jsonl", jsonl(rows))
        return Read(path, overrides, staging=tmp_path / "staging", allow_hosts=allow_hosts, **settings)

    return read


def test_paths_stay_under_the_root_unless_allowed(tmp_path):
    secret = write(tmp_path / "data-private/a.png", png(0))
    write(tmp_path / "data/pictures/b.png", png(1))
    (tmp_path / "data/link.png").symlink_to(secret)
    outside = [str(secret), f"file://{secret}", "../../data-private/a.png", "../link.png", f"{secret}.gone"]
    inside = ["../pictures/b.png", "pictures/b.png"]
    write(tmp_path / "data/tables/a.jsonl", jsonl({"image": path} for path in [*outside, "memory://a.png", *inside]))
    read = Read(tmp_path / "data/**/*.jsonl")
    assert read.codes == ["not_allowed"] * 6 + [None] * 2
    assert "input.allow_paths" in read.errors[0]
    assert Read(tmp_path / "data/**/*.jsonl", allow_paths=str(secret.parent)).keys[:4] == [[key(0)]] * 4


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "127.1", "2130706433", "[::ffff:127.0.0.1]"])
def test_loopback_is_refused_by_default(read, server, host):
    result = read(f"http://{host}:{server.server_port}/png/0", allow_hosts=[])
    assert result.codes == ["not_allowed"]
    assert "input.allow_hosts" in result.errors[0]
    assert not server.hits


def test_addresses_are_judged_without_connecting():
    private = ["10.1.2.3", "192.168.0.9", "169.254.7.7", "100.64.0.1", "0.0.0.0", "fe80::1%1", "fd00::1"]
    assert not any(web.is_allowed("a.example", address, ()) for address in [*private, "64:ff9b::a01:203"])
    assert web.is_allowed("a.example", "93.184.216.34", ())
    assert web.is_allowed("a.example", "10.1.2.3", ("10.0.0.0/8",))
    assert web.is_allowed("A.example", "10.1.2.3", ("*.example",))
    assert not web.is_allowed("a.example", "10.1.2.3", ("10.2.0.0/16", "b.example"))


def test_redirects_are_followed_and_guarded(read, server, tmp_path):
    start = f"http://localhost:{server.server_port}/to/"
    server.redirect = f"{server.url}/png/0"
    assert read(start, allow_hosts="localhost").codes == ["not_allowed"]
    assert server.hits == {"to": 1}
    assert read(start).keys == [[key(0)]]
    server.redirect = f"file://{write(tmp_path / 'a.png', png(0))}"
    assert read(start).codes == ["not_allowed"]
    server.redirect = "/to/"
    assert "redirects more than" in read(start).errors[0]


def test_the_guard_holds_behind_a_proxy(read, server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    assert read("/png/0", allow_hosts=[]).codes == ["not_allowed"]
    assert read("/png/0").keys == [[key(0)]]
    assert server.hits == {"png": 1}


def test_a_url_is_fetched_once_and_staged(read, server, tmp_path):
    result = read("/png/0", "/png/1", "/png/0")
    assert result.fetch() == [[png(0)], [png(1)], [png(0)]]
    assert server.hits == {"png": 2}
    (tmp_path / "staging" / result.rows[1]["media"][0]["staged"]).unlink()
    assert result.fetch() == [[png(0)], [png(1)], [png(0)]]
    server.shift = 5
    first, second, _ = result.fetch()
    assert (first, second.code) == ([png(0)], "changed")


def test_fetches_overlap_up_to_the_limit_and_keep_their_order(read, server):
    server.barrier = threading.Barrier(3)
    assert read(*(f"/together/{at}" for at in range(12)), http_per_host=3).keys == [[key(at)] for at in range(12)]
    assert server.most == 3


def test_retry_after_is_obeyed(read, server):
    server.retry_after = 1
    assert read("/busy/0").keys == [[key(0)]]
    assert server.times[1] - server.times[0] >= 1
    server.retry_after = 86_400
    assert read("/status/503").rows[0]["error"]["transient"]
    assert server.hits["status"] == 1


@pytest.mark.parametrize(
    ("path", "cause", "transient", "requests"),
    [
        ("/status/404", "404", False, 1),
        ("/status/500", "500", True, 3),
        ("/cut/", "connection failed", True, 3),
        ("/drip/", "input.http_timeout", True, 3),
        ("/endless/", "media.max_bytes", False, 1),
    ],
)
def test_failures_are_error_rows(read, server, path, cause, transient, requests):
    timeout = 0.3 if path == "/drip/" else 30
    (row,) = read(path, overrides={"media.max_bytes": 50_000}, http_timeout=timeout).rows
    assert cause in row["error"]["message"]
    assert (row["error"]["transient"], server.hits.total()) == (transient, requests)


def test_a_silent_host_is_left_for_the_next_run(read, server, monkeypatch):
    monkeypatch.setattr(web, "GIVE_UP_AFTER", 1)
    result = read(*(f"/cut/{at}" for at in range(40)))
    assert all(row["error"]["transient"] for row in result.rows)
    assert "not replying" in result.errors[-1]
    assert server.hits["cut"] < 3 * 40


def test_signatures_reach_no_column_or_message(read, server):
    with_password = server.url.replace("//", "//ann:SECRET@") + "/png/2"
    result = read("/png/0?X-Amz-Signature=SECRET", "/status/403?sig=SECRET", with_password, "/png/3?w=20&h=a@2x")
    assert "SECRET" not in str(result.rows)
    assert result.column("image") == [
        server.url + path for path in ("/png/0", "/status/403", "/png/2", "/png/3?w=20&h=a@2x")
    ]
    assert result.codes == [None, "fetch_failed", None, None]


def test_shards_are_read_from_a_web_server(server):
    read = Read(f"{server.url}/shard/{{0..1}}.tar?token=SECRET")
    assert read.fetch() == [[png(0)], [png(0)]]
    assert [row["source"] for row in read.rows] == ["0.tar", "1.tar"]
    assert "SECRET" not in str([(shard.name, shard.version, shard.detail) for shard in read.shards])
