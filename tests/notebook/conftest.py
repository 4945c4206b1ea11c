import pytest

from pipeline.driver import flow
from pipeline.runners import dataflow
from tests.support.local import LocalRunner


@pytest.fixture
def without_actors(monkeypatch):
    """Ray writes the rows and reads them back, but the job between runs in this process, which spares its start-up."""
    monkeypatch.setattr(flow, "Runner", LocalRunner)
    with dataflow.in_process():
        yield
