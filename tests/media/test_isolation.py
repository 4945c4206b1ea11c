import errno
import resource

import numpy as np
import pytest

from pipeline.media.isolation import Child


@pytest.fixture
def child():
    child = Child()
    yield child
    child.stop()


def test_arrays_stay_as_they_came_when_later_ones_take_their_way(child):
    counts = [3_000_000, 10, 0, 500_000]
    parts = [child.call(np.divmod, (np.arange(count), 7), {}) for count in counts]
    for count, found in zip(counts, parts, strict=True):
        np.testing.assert_array_equal(found, np.divmod(np.arange(count), 7))


def test_pixels_that_do_not_fit_on_the_disk_are_an_error_and_not_the_last_pictures(child):
    assert child.call(np.full, (4_000, 1, np.uint8), {}).sum() == 4_000
    child.call(resource.setrlimit, (resource.RLIMIT_FSIZE, (1_000, 1_000)), {})
    with pytest.raises(OSError) as raised:
        child.call(np.full, (4_000, 2, np.uint8), {})
    assert raised.value.errno == errno.EFBIG
    assert child.call(np.full, (500, 3, np.uint8), {}).sum() == 1_500
