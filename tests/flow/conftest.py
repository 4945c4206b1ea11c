import pytest

from tests.support.jobs import stand_in_job


@pytest.fixture(scope="module")
def local_ray():
    import ray

    ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=1 << 30)
    yield ray
    ray.shutdown()


@pytest.fixture
def job(tmp_path, cheap_model):
    return stand_in_job(tmp_path, cheap_model)
