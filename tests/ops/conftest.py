import pytest

from tests.ops.support import BarePython, copy_checkout


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("checkout"))


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    BarePython(folder).pip("wheel", "--wheel-dir", folder, copy_checkout(folder / "source"))
    [built] = folder.glob("mmpipe-*.whl")
    return built
