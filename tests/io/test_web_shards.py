"""Shards on web servers that are slow, busy or down."""

import time

import pytest

from pipeline.errors import ConfigError, MmpipeError, ShardError
from pipeline.io import remote, storage
from pipeline.sources import base, discover
from pipeline.sources.discovery import files
from pipeline.stages.scan import scan_shard
from tests.sources.helpers import Read, key, make_job, png

ROW = b'{"prompt": "Hello"}\n'


@pytest.mark.slow
def test_a_download_may_take_any_time_while_it_moves(web, monkeypatch):
    """Here aiohttp's five minutes are a tenth of a second, and the download outlasts `http_timeout` too."""
    import aiohttp

    def answer(request):
        request.reply(200, b"", {"Content-Length": 30 << 16})
        for _ in range(30 if request.command == "GET" else 0):
            request.wfile.write(bytes(1 << 16))
            time.sleep(0.05)

    web.answer = answer
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.1))
    monkeypatch.setattr(remote, "_http_timeout", 1)
    with storage.open_file(f"{web.url}/a.tar") as file:
        assert len(file.read()) == 30 << 16


@pytest.mark.slow
@pytest.mark.timeout(30)
@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nServer: ", b"HTTP/1.1 200 OK\r\n\r\n"], ids=["head", "body"])
def test_a_server_that_drips_is_given_up(web, monkeypatch, start):
    monkeypatch.setattr(remote, "ATTEMPTS", 1)
    web.answer = lambda request: request.reply(200, ROW) if request.command == "HEAD" else request.drip(start)
    with pytest.raises(ShardError, match=r"input\.http_timeout"):
        Read(f"{web.url}/a.jsonl", http_timeout=0.5)


@pytest.mark.parametrize(("seconds", "expected"), [(70, [70, 70, 70]), (86_400, [])])
def test_a_busy_server_is_left_alone_for_as_long_as_it_asks(web, waits, seconds, expected):
    web.answer = lambda request: request.reply(429, b"", {"Retry-After": seconds})
    with pytest.raises(storage.StorageError, match="429") as caught:
        storage.open_file(f"{web.url}/a.jsonl")
    assert caught.value.transient
    assert waits == expected


@pytest.mark.parametrize("names", ["{00..99}.jsonl", "{00,01}"])
def test_an_outage_among_named_files_is_not_taken_for_their_absence(web, monkeypatch, names):
    monkeypatch.setattr(files, "MOST_MISSING", 30)
    web.answer = lambda request: request.reply(200, ROW) if request.path.startswith("/00") else request.reply(503)
    with pytest.raises(MmpipeError, match="503") as caught:
        discover(make_job(f"{web.url}/{names}").input)
    assert caught.value.exit_status == 1


def test_one_shard_that_is_down_holds_no_other_back(web):
    web.answer = lambda request: request.reply(200, ROW) if request.path == "/0.jsonl" else request.reply(503)
    assert [shard.name for shard in discover(make_job(f"{web.url}/{{0,1}}.jsonl").input)] == ["0.jsonl", "1.jsonl"]


@pytest.mark.parametrize("suffix", [".jsonl", ".png", ""])
def test_a_file_that_an_outage_hides_keeps_its_shards(web, monkeypatch, caplog, suffix):
    monkeypatch.setattr(base, "SHARD_BYTES", 1000)
    body = png(0) if suffix == ".png" else ROW * 200
    config = make_job(f"{web.url}/{{0,1}}{suffix}").input
    web.answer = lambda request: request.reply(200, body, {"ETag": "one"})
    before = discover(config)
    assert len(before) == 1 if suffix == ".png" else len(before) > 2
    web.answer = lambda request: request.reply(*(200, body, {"ETag": "one"}) if "0" in request.path else [503])
    assert discover(config, before) == before
    assert "503" in caplog.text


def test_a_new_picture_is_read_whole_after_an_outage(web):
    web.answer = lambda request: request.reply(200, png(0)) if "0" in request.path else request.reply(503)
    job = make_job(f"{web.url}/{{0,1}}.png")
    (shard,) = discover(job.input)
    error = scan_shard(shard, job).table["error"][1].as_py()
    assert error["transient"] and "503" in error["message"]
    web.answer = lambda request: request.reply(200, png(1))
    assert scan_shard(shard, job).table["media"][1][0]["key"].as_py() == key(1)


def test_a_head_is_short_though_the_server_ignores_ranges(web):
    web.answer = lambda request: request.reply(200, ROW * 9)
    assert storage.read_head(f"{web.url}/a.jsonl", 5) == ROW[:5]


def test_named_shards_that_are_forbidden_are_not_called_missing(web):
    web.answer = lambda request: request.reply(403)
    with pytest.raises(ConfigError, match="403"):
        discover(make_job(f"{web.url}/{{0,1}}.jsonl").input)
