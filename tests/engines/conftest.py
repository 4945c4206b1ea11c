import pytest

pytest.register_assert_rewrite("tests.engines.behaviour", "tests.engines.support")


@pytest.fixture(scope="module")
def host():
    from tests.engines.support import Host

    host = Host()
    yield host
    host.close()
