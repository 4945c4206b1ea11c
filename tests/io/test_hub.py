"""`hf://` inputs. The Hub limits calls to its API far more tightly than downloads."""

import time
from types import SimpleNamespace

import pytest

from pipeline.io import storage
from pipeline.sources.rows.loader import noting_versions
from tests.sources.helpers import Read, jsonl, key, parquet, png
from tests.support.hub import blob_id, local_hub
from tests.support.web import serving

pytestmark = pytest.mark.slow
ROOT = "hf://datasets/maker/tiny"
PICTURES = {f"photos/{seed:02d}.png": png(seed) for seed in range(20)}


@pytest.fixture
def hub(tmp_path, waits, monkeypatch):
    """The client takes some pauses by itself, and these are only noted too."""
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": waits.append}))
    with local_hub(tmp_path) as hub:
        hub.commit(PICTURES)
        yield hub


def api_calls(hub):
    return sum(" /api/" in request for request in hub.server.requests)


def test_a_folders_pictures_cost_no_api_call(hub):
    assert Read(f"{ROOT}/photos").keys == [[key(seed)] for seed in range(20)]
    assert api_calls(hub) < 10
    assert len(hub.sent) == 20


def test_the_pictures_that_rows_point_at_share_one_listing(hub):
    hub.commit({"rows.jsonl": jsonl({"image": name} for name in [*PICTURES, "photos/gone.png"]).encode()})
    versions = {}
    with noting_versions(versions):
        read = Read(f"{ROOT}/rows.jsonl")
    assert (read.keys[:20], read.codes[20]) == ([[key(seed)] for seed in range(20)], "missing_file")
    assert versions == {f"{ROOT}/{name}": f"{len(data)}-{blob_id(data)}" for name, data in PICTURES.items()}
    assert api_calls(hub) < 20


def test_a_new_commit_is_seen_at_once(hub):
    for seeds in ([0], [1, 2]):
        hub.commit({"tables/a.parquet": (data := parquet({"image": [png(seed) for seed in seeds]}))})
        assert storage.describe(f"{ROOT}/tables/a.parquet").version == f"{len(data)}-{blob_id(data)}"
        assert Read(f"{ROOT}/tables").keys == [[key(seed)] for seed in seeds]


def test_empty_and_missing_files(hub):
    hub.commit({"empty.txt": b""})
    assert storage.read_head(f"{ROOT}/empty.txt", 9) == b""
    for uri in (f"{ROOT}/gone.txt", "hf://datasets/maker/typo/a.txt"):
        with pytest.raises(FileNotFoundError):
            storage.read_head(uri, 9)
    with pytest.raises(IsADirectoryError):
        storage.describe(f"{ROOT}/photos")


@pytest.mark.parametrize("header", [{"Retry-After": "200"}, {"RateLimit": '"api";r=0;t=200'}])
def test_a_rate_limit_is_waited_out(hub, waits, header):
    hub.server.answer = lambda request: hub.answer(request) if waits else request.reply(429, b"", header)
    assert storage.describe(f"{ROOT}/photos/00.png").size == len(png(0))
    assert waits == [200]


def test_a_rate_limit_on_a_listing_is_waited_out(hub, waits):
    def answer(request):
        is_limited = "/tree/" in request.path and not waits
        request.reply(429, b"", {"Retry-After": 200}) if is_limited else hub.answer(request)

    hub.server.answer = answer
    assert storage.walk(ROOT, lambda name: True).keys() == PICTURES.keys()
    assert waits == [pytest.approx(200, abs=1)]


def test_a_large_file_comes_from_another_host_that_gets_no_token(hub, monkeypatch):
    tokens = {}

    def deliver(request):
        tokens["delivery"] = request.headers["Authorization"]
        hub.answer(request)

    def answer(request):
        if request.command != "GET" or "/resolve/" not in request.path:
            return hub.answer(request)
        tokens["hub"] = request.headers["Authorization"]
        request.reply(302, b"", {"Location": delivery.url + request.path})

    monkeypatch.setenv("HF_TOKEN", "made-up")
    hub.server.answer = answer
    with serving(deliver) as delivery, storage.open_file(f"{ROOT}/photos/00.png") as file:
        file.seek(8)
        assert file.read() == png(0)[8:]
    assert tokens == {"hub": "Bearer made-up", "delivery": None}
