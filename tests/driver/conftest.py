import signal
from pathlib import Path

import pytest

from pipeline.driver import flow
from pipeline.runners import dataflow
from tests.support.jobs import stand_in_job
from tests.support.local import LocalRunner


@pytest.fixture
def job(tmp_path, cheap_model):
    return stand_in_job(tmp_path, cheap_model)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Commands run in this process, in a folder that has an empty `in`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(flow, "Runner", LocalRunner)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    Path("in").mkdir()
    with dataflow.in_process():
        yield
