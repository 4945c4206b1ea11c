"""A perceptual hash: what stays of a picture when it is resized or compressed again.

It is 256 bits, one for each of the lowest frequencies of the picture's brightness, then a 4 x 4 colour
thumbnail. The bits alone are blind to colour and to brightness.
"""

import numpy as np
from PIL import Image

_BIT_BYTES = 32
HASH_BYTES = _BIT_BYTES + 4 * 4 * 3
BANDS = 16

_SIDE = 64
_COSINES = np.cos(np.pi / _SIDE * np.outer(np.arange(1, 17), np.arange(_SIDE) + 0.5))
_LEAST_CONTRAST = 2.0  # grey levels: the bits of a flatter picture are noise
_COLOUR_TOLERANCE = 10  # levels, in any channel of any cell
_BAND_BITS = 26
# An odd stride visits every bit once, so each band samples low and high frequencies alike.
_BAND_PLACES = np.array([(band * 16 + np.arange(_BAND_BITS) * (2 * band + 37)) % 256 for band in range(BANDS)])


def perceptual_hash(image: Image.Image) -> bytes | None:
    """None for a picture too flat to be told from others."""
    small = image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, reducing_gap=3)
    grey = np.asarray(small.convert("L"), np.float64)
    if grey.std() < _LEAST_CONTRAST:
        return None
    waves = _COSINES @ grey @ _COSINES.T
    return np.packbits(waves > np.median(waves)).tobytes() + small.reduce(_SIDE // 4).tobytes()


def band_keys(hashes: np.ndarray) -> np.ndarray:
    """[pictures, HASH_BYTES] to [pictures, BANDS] integers. Pictures that look alike nearly always share one."""
    bits = np.unpackbits(hashes[:, :_BIT_BYTES], axis=1)
    weights = 1 << np.arange(_BAND_BITS)
    return np.stack([bits[:, places] @ weights | band << _BAND_BITS for band, places in enumerate(_BAND_PLACES)], 1)


def alike(first: np.ndarray, second: np.ndarray, distance: int) -> np.ndarray:
    """Compare two stacks of hashes, pair by pair."""
    differing = np.bitwise_count(first[:, :_BIT_BYTES] ^ second[:, :_BIT_BYTES]).sum(axis=1)
    colours = np.abs(first[:, _BIT_BYTES:].astype(np.int16) - second[:, _BIT_BYTES:]).max(axis=1)
    return (differing <= distance) & (colours <= _COLOUR_TOLERANCE)
