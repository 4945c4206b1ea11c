import pytest

from tests.support.jobs import Oracle, stand_in_job
from tests.support.s3 import s3_server


@pytest.fixture(scope="module")
def local_ray():
    import ray

    ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=1 << 30)
    yield ray
    ray.shutdown()


@pytest.fixture(scope="session")
def oracle(cheap_model):
    return Oracle(cheap_model)


@pytest.fixture
def job(tmp_path, cheap_model):
    return stand_in_job(tmp_path, cheap_model)


@pytest.fixture(scope="module")
def store():
    with s3_server() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.env.items():
            patch.setenv(name, value)
        yield server
