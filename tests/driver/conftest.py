import pytest

from tests.support.jobs import stand_in_job


@pytest.fixture
def job(tmp_path, cheap_model):
    return stand_in_job(tmp_path, cheap_model)
