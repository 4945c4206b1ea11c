"""An encoder downloads its own tensors' bytes, and no others."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load as load_tensors
from safetensors.torch import load_file, save

from pipeline.errors import MmpipeError
from pipeline.models import excerpts
from pipeline.models.checkpoint import Checkpoint
from tests.models.support import load, noise, sized
from tests.support.hub import local_hub
from tests.support.web import serving

NAME, FILE = "maker/tiny", "model.safetensors"
TENSORS = {"a": torch.ones(1000), "tower.b": torch.arange(700.0), "z": torch.ones(1000)}
WHOLE = save(TENSORS)


@pytest.fixture
def hub(tmp_path):
    with local_hub(tmp_path / "cache") as hub:
        yield hub


def weights_sent(hub):
    return sum(size for name, size in hub.sent if name.endswith(".safetensors"))


def tower_of(hub, data=WHOLE):
    hub.commit({"config.json": b"{}", FILE: data})
    return Checkpoint.open(NAME).tensors("tower.")


def assert_is_the_tower(found):
    torch.testing.assert_close(found, {"tower.b": TENSORS["tower.b"]}, rtol=0, atol=0)


@pytest.mark.slow
def test_inklings_encoder_takes_its_tensors_from_among_the_language_models(hub, tiny, tmp_path, monkeypatch):
    """The published checkpoint scatters them over files that hold mostly experts."""
    folder = shutil.copytree(tiny("inkling"), tmp_path / "model")
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= load_file(path)
    files = {path.name: path.read_bytes() for path in folder.iterdir() if "safetensors" not in path.name}
    homes = {name: f"part-{place % 5}.safetensors" for place, name in enumerate(sorted(tensors))}
    parts = {file: save({name: tensors[name] for name in homes if homes[name] == file}) for file in {*homes.values()}}
    hub.commit(files | parts | {"model.safetensors.index.json": json.dumps({"weight_map": homes}).encode()})

    def embedding(family):
        tower = family.load_tower(torch.device("cpu"), torch.float32)
        return tower.embed([family.prepare(noise(90, 50), sized(90, 50))])[0]

    expected = embedding(load(folder))
    assert (embedding(load(NAME)) == expected).all()
    own = sum(tensor.nbytes for name, tensor in tensors.items() if name.startswith(("model.visual.", "model.audio.")))
    headers = sum(8 + int.from_bytes(data[:8], "little") for data in parts.values())
    assert weights_sent(hub) == own + headers + len(parts) < sum(map(len, parts.values()))

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (embedding(load(NAME)) == expected).all()


def test_a_file_that_an_engine_has_fetched_is_used(hub):
    hub.commit({"config.json": b"{}", FILE: WHOLE})
    checkpoint = Checkpoint.open(NAME)
    checkpoint.folder()
    assert_is_the_tower(checkpoint.tensors("tower."))
    assert weights_sent(hub) == len(WHOLE)


def test_a_mirror_without_ranges_sends_the_whole_file(hub):
    hub.serves_ranges = False
    assert_is_the_tower(tower_of(hub))
    assert len([name for name, _ in hub.sent if name == FILE]) == 2  # the first is dropped unread


def test_ranges_follow_a_redirect_without_the_token_and_outlast_faults(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setattr("huggingface_hub.utils._http.time", type("Time", (), {"sleep": staticmethod(lambda _: None)}))
    faults = [None, (503, b""), (429, b""), None, None, (206, b"cut", {"Content-Length": 2800})]
    tokens = {"hub": set(), "files": set()}

    def files(request):
        tokens["files"].add(request.headers["Authorization"])
        return request.reply(*fault) if faults and (fault := faults.pop(0)) else hub.answer(request)

    def front(request):
        tokens["hub"].add(request.headers["Authorization"])
        moved = request.headers["Range"]
        return request.reply(302, b"", {"Location": store.url + request.path}) if moved else hub.answer(request)

    with serving(files) as store:
        hub.server.answer = front
        assert_is_the_tower(tower_of(hub))
    assert (faults, tokens) == ([], {"hub": {"Bearer hf_secret"}, "files": {None}})


def with_header(header):
    return len(header).to_bytes(8, "little") + header + bytes(8)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (WHOLE[:5000], "not a whole safetensors file"),
        (WHOLE[:20], "not a whole safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not a safetensors file"),
        (with_header(b"{"), "header is damaged"),
        (with_header(b"[1]"), "header is damaged"),
        (with_header(b'{"tower.b": {}}'), "header is damaged"),
        (with_header(b'{"tower.b": {"data_offsets": ["0", "8"]}}'), "header is damaged"),
        (with_header(b'{"tower.b": {"data_offsets": [8]}}'), "header is damaged"),
    ],
    ids=range(8),
)
def test_a_damaged_file_is_named_and_leaves_nothing_in_the_cache(hub, tmp_path, data, cause):
    with pytest.raises(MmpipeError, match=f"Cannot fetch {FILE} of {NAME}: .*{cause}"):
        tower_of(hub, data)
    assert [path for path in tmp_path.glob("cache/**/tensors/*") if path.suffix != ".lock"] == []


@settings(max_examples=40, deadline=None)
@given(
    st.dictionaries(
        st.text("abé", min_size=1, max_size=3),
        st.tuples(st.sampled_from([torch.uint8, torch.bfloat16, torch.float32]), st.integers(1, 40)),
    ),
    st.lists(st.text("abé_", max_size=2), max_size=2).map(tuple),
)
def test_an_excerpt_holds_just_the_tensors_with_those_prefixes(kinds, prefixes):
    tensors = {name: (torch.rand(size) * 200).to(dtype) for name, (dtype, size) in kinds.items()}
    data = save(tensors, {"format": "pt"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(excerpts, "RANGE_BYTES", 50)
        found = load_tensors(b"".join(excerpts.excerpt(lambda start, end: data[start:end], prefixes)))
    expected = {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
