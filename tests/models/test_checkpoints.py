"""Local folders and the hub."""

import hashlib
import json
import os
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from pipeline.errors import ConfigError, MmpipeError
from pipeline.models import stores
from pipeline.models.checkpoint import Checkpoint
from tests.models.support import edit_json, load, run_python

TOWER_FILE = "model-00001-of-00003.safetensors"
EXTRAS = ("onnx/model.onnx", "original/config.json", "pytorch_model.bin", "consolidated.safetensors", "a.gguf")


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama4"), tmp_path / "model")


def identity(folder):
    return Checkpoint.open(str(folder)).identity


def test_a_folder_is_known_by_its_contents(folder, tiny):
    before = identity(tiny("llama4"))
    os.utime(folder / TOWER_FILE, (0, 0))
    (folder / "README.md").write_text("Notes do not count.")
    assert identity(folder) == identity(f"file://{folder}") == before
    edit_json(folder / "preprocessor_config.json", lambda config: config.update(max_patches=4))
    assert identity(folder) != before


def test_weights_are_hashed_once_and_again_when_a_byte_changes(folder, monkeypatch):
    hashed = []

    def counting(file, algorithm):
        hashed.append(os.path.basename(file.name))
        return hashlib.file_digest(file, algorithm)

    monkeypatch.setattr(stores, "file_digest", counting)
    monkeypatch.setattr(stores, "time", SimpleNamespace(time=lambda: time.time() + 60))
    before, stat = identity(folder), (folder / TOWER_FILE).stat()
    assert identity(folder) == before
    assert hashed.count(TOWER_FILE) == 1

    while (folder / TOWER_FILE).stat().st_ctime_ns == stat.st_ctime_ns:
        with (folder / TOWER_FILE).open("r+b") as file:
            file.seek(stat.st_size // 2)
            file.write(b"changed")
    os.utime(folder / TOWER_FILE, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert identity(folder) != before


def test_only_the_files_that_hold_the_tensors_are_read(folder):
    expected = load_file(folder / TOWER_FILE)
    (folder / "model-00002-of-00003.safetensors").unlink()
    (folder / "model-00003-of-00003.safetensors").write_bytes(b"half a download")
    checkpoint = Checkpoint.open(str(folder))
    found = checkpoint.tensors(["vision_model.", "multi_modal_projector."])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert list(checkpoint.tensors("multi_modal_projector.")) == ["multi_modal_projector.linear_1.weight"]
    with pytest.raises(ConfigError, match="lacks model-00002"):
        checkpoint.folder()
    with pytest.raises(MmpipeError, match=r"model-00003.* is not a whole"):
        checkpoint.tensors("language_model.model.layers.1.feed_forward.router")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", None, "not a folder that holds config.json"),
        ("config.json", "{", "not valid JSON"),
        ("config.json", "[]", "JSON object"),
        ("config.json", '{"model_type": "llama4"}', "lacks 'vision_config'"),
        ("tokenizer.json", "{}", "tokenizer.json .* cannot be read"),
        ("chat_template.jinja", None, "no chat template"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(folder, name, content, cause):
    (folder / name).unlink()
    if content:
        (folder / name).write_text(content)
    with pytest.raises(ConfigError, match=cause):
        load(folder)


def test_a_node_without_the_folder_says_so(folder):
    checkpoint = Checkpoint.open(str(folder))
    shutil.rmtree(folder)
    with pytest.raises(MmpipeError, match="not on this node"):
        checkpoint.folder()


@pytest.fixture
def hub(folder, tmp_path):
    """A stand-in for the hub on loopback, with one repository, that notes which files it sends."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()} | dict.fromkeys(EXTRAS, b"{}")
    commits, sent = {"main": "a" * 40, "old": "b" * 40}, []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            parts = self.path.partition("?")[0].split("/", 5)
            commit, body = commits.get(parts[-2], parts[-2]), None
            if parts[1:5] == ["api", "models", "maker", "tiny"]:
                listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
                body = json.dumps(listing).encode()
            elif parts[1:3] == ["maker", "tiny"] and commit in commits.values():
                body = files.get(parts[-1])
            self.send_response(404 if body is None else 200)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(self.path.encode()).hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            return body or b""

        def do_GET(self):
            sent.append(self.path.split("/", 5)[-1])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    code = """
import json, sys
from pipeline.errors import MmpipeError
from pipeline.models import open_family
from pipeline.config.model import ModelConfig
try:
    checkpoint = open_family(ModelConfig(sys.argv[1], sys.argv[2])).checkpoint
    if sys.argv[3] == "True":
        checkpoint.folder()
    print(json.dumps(checkpoint.identity))
except MmpipeError as error:
    print(json.dumps(f"{type(error).__name__}: {error}"))
"""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        place = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        place |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf"), "HF_TOKEN": ""}

        def open_model(name="maker/tiny", revision="main", weights=False, offline=False, **environment):
            environment |= {"HF_HUB_OFFLINE": str(int(offline))}
            return run_python(code, name, revision, weights, **place, **environment)

        yield SimpleNamespace(open=open_model, sent=sent, files=files)
        server.shutdown()


@pytest.mark.slow
def test_the_hub_sends_weights_only_when_asked_and_in_one_format(hub, tmp_path):
    assert hub.open() == "a" * 40
    assert "tokenizer.json" in hub.sent and not any(map(stores.is_weights, hub.sent))
    assert hub.open(offline=True) == "a" * 40
    assert hub.open(offline=True, weights=True).startswith("MmpipeError: Cannot fetch")

    hub.open(weights=True)
    assert sorted(name for name in hub.sent if name in hub.files) == sorted(hub.files.keys() - EXTRAS)
    hub.sent.clear()
    assert hub.open(offline=True, weights=True, MMPIPE_CACHE=str(tmp_path / "empty")) == "a" * 40
    assert hub.sent == []


def test_a_revision_is_resolved_to_its_commit(hub):
    assert hub.open(revision="old") == "b" * 40
    assert hub.open(revision="absent").startswith("ConfigError: model.name 'maker/tiny'")
    assert hub.open(offline=True).startswith("ConfigError: model.name 'maker/tiny'")
    assert hub.open("maker/typo").startswith("ConfigError: model.name 'maker/typo' is not a folder, nor a hub")
