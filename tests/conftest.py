import os
import shutil
from pathlib import Path

import pytest

from benchmarks.loopback import keep_to_loopback

keep_to_loopback()
# Ray's workers and the commands under test import the stand-in engine from here.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))


# Programs that `make install` cannot fetch, by the marker of the tests that need them.
PROGRAMS = {
    "s3": ["weed"],
    "browser": ["chromium", "chromedriver"],
    "kubernetes": ["kube-apiserver", "etcd", "kubectl"],
}


def pytest_runtest_setup(item):
    """A missing program skips its tests, but fails them under .ci/run, which installs it."""
    path = os.pathsep.join([os.environ["PATH"], str(item.config.rootpath / ".tools/bin")])
    for marker in item.iter_markers():
        for program in PROGRAMS.get(marker.name, ()):
            if not shutil.which(program, path=path):
                stop = pytest.fail if os.getenv("MMPIPE_CI") else pytest.skip
                stop(f"{program} is not installed; .ci/run shows how to install it")


@pytest.fixture(scope="session")
def cheap_model(tmp_path_factory):
    """SmolVLM with random weights, at its smallest."""
    from tests.support.checkpoints import write_checkpoint

    return write_checkpoint("smolvlm", tmp_path_factory.mktemp("cheap"), cheap=True, dtype="float32")


@pytest.fixture(scope="session")
def oracle(cheap_model):
    from tests.support.jobs import Oracle

    return Oracle(cheap_model)


@pytest.fixture(scope="session")
def seaweedfs():
    from tests.support.s3 import s3_server

    with s3_server() as server:
        yield server


@pytest.fixture(scope="module")
def server(seaweedfs):
    return seaweedfs.with_new_bucket()


@pytest.fixture(scope="module")
def store(server):
    """The module's bucket, with its credentials in the environment."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.env.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture(scope="module")
def local_ray():
    import ray

    ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=1 << 30)
    yield ray
    ray.shutdown()
