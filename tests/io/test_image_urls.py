"""The URLs in rows, on servers and behind proxies that behave as real ones do."""

import socket
import ssl
import subprocess
from types import SimpleNamespace

import pytest
import urllib3

from pipeline.sources.rows import web as fetching
from tests.sources.helpers import Read, jsonl, key, png, write
from tests.support.parted import pdf, text
from tests.support.web import serving


@pytest.fixture
def read(tmp_path, web, monkeypatch):
    monkeypatch.setattr(fetching, "_quiet_until", {})

    def read(*urls, allow_hosts="127.0.0.1", **settings):
        rows = [{"image": web.url + url if url.startswith("/") else url} for url in urls]
        return Read(write(tmp_path / "a.jsonl", jsonl(rows)), allow_hosts=allow_hosts, http_per_host=1, **settings)

    return read


@pytest.fixture
def clock(monkeypatch):
    """Passes only in sleep."""
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(fetching, "time", clock)
    return clock


def test_a_proxy_looks_up_the_names_that_this_machine_cannot(read, web, monkeypatch):
    def look_up(host, *arguments, real=socket.getaddrinfo, **options):
        if host != "127.0.0.1":
            raise socket.gaierror(socket.EAI_AGAIN, "There is no DNS here")
        return real(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setenv("http_proxy", web.url)
    web.answer = lambda request: request.reply(200, png(0))
    urls = [f"http://{host}/a.png" for host in ("photos.example", "a.corp", "wiki", "b.internal.", "B.Local")]
    assert read(*urls, allow_hosts="*.corp").codes == [None, None, *["not_allowed"] * 3]
    assert sorted(web.requests) == sorted(f"GET {url}" for url in urls[:2])


@pytest.mark.parametrize(
    ("location", "path"),
    [("/é猫.png".encode(), "/%C3%A9%E7%8C%AB.png"), (b"/\xe9.png", "/%E9.png"), (b"/%C3%A9 .png", "/%C3%A9%20.png")],
)
def test_a_redirect_keeps_its_bytes(read, web, location, path):
    moved = (302, b"", {"Location": location.decode("latin-1")})
    web.answer = lambda request: request.reply(*moved if request.path == "/old.png" else (200, png(0)))
    assert read("/old.png").keys == [[key(0)]]
    assert web.requests[1] == f"GET {path}"


def test_a_password_follows_a_redirect_only_to_its_own_server(read, web):
    seen = []

    def answer(request):
        seen.append(request.headers["Authorization"])
        location = {"/a.png": "/b.png", "/b.png": f"{web.url}/c.png", "/c.png": f"{other.url}/d.png"}.get(request.path)
        request.reply(*(302, b"", {"Location": location}) if location else (200, png(0)))

    web.answer = answer
    with serving(answer) as other:
        assert read(web.url.replace("//", "//ann:p%40ss@") + "/a.png").keys == [[key(0)]]
    assert seen == [*["Basic YW5uOnBAc3M="] * 3, None]


@pytest.mark.parametrize(("before", "after", "kept"), [("http", "https", True), ("https", "http", False)])
def test_a_password_follows_to_https_and_never_back(before, after, kept):
    source = urllib3.util.parse_url(f"{before}://ann:pass@photos.example/a")
    assert ("pass" in fetching._follow(source, f"{after}://photos.example/a")) == kept


def test_a_pause_of_minutes_is_waited_out(read, web, clock):
    busy = (429, b"", {"Retry-After": 300})
    web.answer = lambda request: request.reply(*busy if clock.now < 300 else (200, png(0)))
    assert read("/a.png", "/b.png").keys == [[key(0)]] * 2
    assert (clock.now, len(web.requests)) == (301, 3)


@pytest.mark.parametrize(("seconds", "requests"), [(86_400, 1), (250, 3)])
def test_a_host_that_asks_for_too_long_is_left_alone(read, web, clock, seconds, requests):
    web.answer = lambda request: request.reply(429, b"", {"Retry-After": seconds})
    assert all(row["error"]["transient"] for row in read(*(f"/{at}.png" for at in range(20))).rows)
    assert len(web.requests) == requests
    assert clock.now < 600


def test_a_pause_holds_for_the_next_shard(read, web):
    web.answer = lambda request: request.reply(429, b"", {"Retry-After": 86_400})
    read("/a.png")
    assert "asks for a pause" in read("/b.png").errors[0]
    assert len(web.requests) == 1


@pytest.mark.parametrize(
    ("reply", "settings"),
    [
        (b"Content-Length: 0\r\n\r\n", {}),
        (b"\r\n", {}),
        (b"\r\n" + png(0)[:3], {}),
        (b"\r\n" + png(0)[:60], {}),
        (b"Transfer-Encoding: chunked\r\n\r\n3c\r\n" + png(0)[:60] + b"\r\n0\r\n\r\n", {}),
        pytest.param(b"\r\n" + pdf([text("Hello")])[:99], {"pages": "each"}, marks=pytest.mark.slow),
    ],
    ids=["empty", "nothing", "start", "half", "chunked", "pdf"],
)
def test_an_empty_or_cut_reply_is_tried_again(read, web, reply, settings):
    web.answer = lambda request: request.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n" + reply)
    error = read("/a.png", **settings).rows[0]["error"]
    assert (error["code"], error["transient"], len(web.requests)) == ("fetch_failed", True, 3)


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (b"\r\n" + png(0), None),
        (b"Content-Length: 60\r\n\r\n" + png(0)[:60], "undecodable"),
        (b"Content-Type: text/html\r\n\r\n<html>Gone</html>", "undecodable"),
    ],
    ids=["whole", "damaged", "page"],
)
def test_a_whole_reply_is_final(read, web, reply, code):
    web.answer = lambda request: request.wfile.write(b"HTTP/1.0 200 OK\r\n" + reply)
    assert (read("/a.png").codes, len(web.requests)) == ([code], 1)


@pytest.mark.timeout(20, method="thread")
def test_headers_that_drip_are_given_up(read, web):
    web.answer = lambda request: request.drip(b"HTTP/1.1 200 OK\r\nServer: ")
    assert "input.http_timeout" in read("/a.png", http_timeout=0.1).errors[0]


def test_a_picture_that_ends_as_it_should_is_decoded_once(read, web, monkeypatch):
    monkeypatch.setattr("pipeline.sources.rows.loader.identify", None)
    web.answer = lambda request: request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + png(0))
    assert read("/a.png").keys == [[key(0)]]


@pytest.mark.slow
def test_https_checks_the_certificate_and_keeps_the_deadline(read, web, tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", "key", "-out", "cert"], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    web.get_request = lambda: (context.wrap_socket(web.socket.accept()[0], server_side=True), ("127.0.0.1", 0))
    web.answer = lambda request: request.reply(200, png(0))
    url = web.url.replace("http", "https") + "/a.png"
    assert "secure connection failed" in read(url).errors[0]
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    assert read(url).keys == [[key(0)]]
    web.answer = lambda request: request.drip(b"HTTP/1.1 200 OK\r\nServer: ")
    assert "input.http_timeout" in read(url, http_timeout=0.3).errors[0]
