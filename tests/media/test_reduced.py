import numpy as np
import pytest
from PIL import ExifTags, Image

from pipeline.config.media import MediaConfig
from pipeline.errors import RowError
from pipeline.media import decode, decode_for_size, identify
from tests.sources.helpers import encode, pixels

REDUCING = MediaConfig(reduce_jpegs=True)


def photo(size=(2001, 1203), orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encode(Image.fromarray(pixels(1)).resize(size, Image.Resampling.BILINEAR), "JPEG", exif=exif)


@pytest.mark.parametrize(("orientation", "least", "size"), [(1, (500, 300), (501, 301)), (6, (400, 300), (602, 1001))])
def test_a_large_jpeg_comes_upright_and_no_smaller_than_needed(orientation, least, size):
    data = photo(orientation=orientation)
    reduced = decode_for_size(data, identify(data, REDUCING, "bytes"), REDUCING, least)
    whole = Image.fromarray(decode(data, "image", REDUCING)).resize(size)
    assert reduced.shape == (*size[::-1], 3)
    assert np.abs(reduced - np.asarray(whole, np.int16)).mean() < 2


@pytest.mark.parametrize("by", ["pixels", "bytes"])
def test_only_what_may_be_reduced_has_another_key(by):
    large, small = photo(), photo((800, 600))
    assert identify(large, REDUCING, by).key != (info := identify(large, MediaConfig(), by)).key
    assert decode_for_size(large, info, MediaConfig(), (8, 8)).shape == (1203, 2001, 3)
    assert identify(small, REDUCING, by) == (info := identify(small, MediaConfig(), by))
    assert decode_for_size(small, info, REDUCING, (8, 8)).shape == (600, 800, 3)


def test_a_cut_jpeg_is_still_an_error():
    cut = photo()[:20_000]
    with pytest.raises(RowError, match="truncated"):
        decode_for_size(cut, identify(cut, REDUCING, "bytes"), REDUCING, (500, 300))
