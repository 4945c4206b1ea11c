import functools

import pytest

from pipeline.config.model import ModelConfig
from pipeline.models import open_family
from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A shared checkpoint folder for each family and set of options. Copy it before changing it."""

    @functools.cache
    def folder(family, **options):
        return write_checkpoint(family, tmp_path_factory.mktemp(family), **options)

    return folder


@pytest.fixture
def family(tiny):
    return lambda name, **settings: open_family(ModelConfig(str(tiny(name)), **settings))


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MMPIPE_CACHE", str(tmp_path / "mmpipe-cache"))
