import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pipeline.errors import ConfigError, MmpipeError
from pipeline.io import storage
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.stores import cache_root
from tests.models.support import IMAGE, load, says
from tests.support.checkpoints import write_adapter

pytestmark = pytest.mark.s3
TOWER_FILE = "model-00001-of-00003.safetensors"


@pytest.fixture
def upload(server, monkeypatch, tmp_path):
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)

    def upload(folder, name="model"):
        uri = storage.join(server.uri, tmp_path.name, name)
        for path in folder.iterdir():
            storage.write_bytes(storage.join(uri, path.name), path.read_bytes())
        return uri

    return upload


@pytest.fixture
def downloads(monkeypatch):
    names, open_file = [], storage.open_file

    def noting(uri, **options):
        names.append(os.path.basename(uri))
        return open_file(uri, **options)

    monkeypatch.setattr(storage, "open_file", noting)
    return names


def test_each_file_is_fetched_once_a_node_and_only_when_needed(upload, downloads, tiny, family):
    local, uri = tiny("llama4"), upload(tiny("llama4"))
    storage.write_bytes(f"{uri}/onnx/config.json", b"{}")
    remote, messages = load(uri + "/"), [says("user", IMAGE, "a cat")]
    assert remote.encode_chat(messages) == family("llama4").encode_chat(messages)
    assert not [name for name in downloads if name.endswith(".safetensors")]

    expected = family("llama4").checkpoint.tensors("multi_modal_projector.")
    for _ in range(2):
        torch.testing.assert_close(remote.checkpoint.tensors("multi_modal_projector."), expected, rtol=0, atol=0)
    assert [name for name in downloads if name.endswith(".safetensors")] == [downloads.pop()] == [TOWER_FILE]
    [excerpt] = (cache_root() / "tensors").iterdir()
    assert excerpt.stat().st_size < sum(tensor.nbytes for tensor in expected.values()) + 200

    with ThreadPoolExecutor(4) as workers:
        [folder] = set(workers.map(lambda packed: pickle.loads(packed).folder(), [pickle.dumps(remote.checkpoint)] * 4))
    assert remote.checkpoint.tensors("vision_model.")
    assert sorted(downloads) == sorted(os.listdir(local)) == sorted(os.listdir(folder))
    assert all((folder / path.name).read_bytes() == path.read_bytes() for path in local.iterdir())


def test_a_bucket_is_known_by_its_contents_and_may_not_change_under_a_job(upload, tiny):
    uri = upload(tiny("llama4"))
    checkpoint = Checkpoint.open(uri)
    assert Checkpoint.open(upload(tiny("llama4"), "copy")).identity == checkpoint.identity

    storage.write_bytes(f"{uri}/{TOWER_FILE}", (tiny("llama4", seed=1) / TOWER_FILE).read_bytes())
    assert Checkpoint.open(uri).identity != checkpoint.identity
    for _ in range(2):  # the first failure leaves nothing behind that the second would trust
        with pytest.raises(MmpipeError, match="changed while the job ran"):
            checkpoint.tensors("vision_model.")


def test_an_adapter_comes_from_a_bucket(upload, tiny, family, tmp_path):
    local = write_adapter(tiny("llama4"), tmp_path / "adapter")
    fetched = family("llama4").open_adapter(upload(local)).path()
    assert fetched != local
    assert all((fetched / path.name).read_bytes() == path.read_bytes() for path in local.iterdir())


def test_an_empty_or_forbidden_bucket_is_refused(upload, server, monkeypatch):
    with pytest.raises(ConfigError, match=r"holds config\.json"):
        load(f"{server.uri}/absent")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(ConfigError, match="cannot be read"):
        load(f"{server.uri}/absent")
