"""Cut out the metadata that stops Pillow from reaching good pixels."""

import zlib
from collections.abc import Iterator

_PNG_MAGIC = b"\x89PNG\r\n\x1a\n"
_PNG_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_JPEG_SCAN = 0xDA
_JPEG_ADOBE = 0xEE


def drop_metadata(data: bytes) -> bytes:
    """The file with less metadata, or unchanged. Orientation and colours go only on a second call."""
    for keep_looks in (True, False):
        if data.startswith(_PNG_MAGIC):
            bare = b"".join(_png_parts(data, keep_looks))
        elif data.startswith(b"\xff\xd8"):
            bare = b"".join(_jpeg_parts(data, keep_looks))
        else:
            break
        if len(bare) < len(data):
            return bare
    return data


def _png_parts(data: bytes, keep_looks: bool) -> Iterator[bytes]:
    start = len(_PNG_MAGIC)
    yield _PNG_MAGIC
    while start + 12 <= len(data):
        end = start + 12 + int.from_bytes(data[start : start + 4], "big")
        chunk = data[start:end]
        name = chunk[4:8]
        if name in _PNG_PIXELS or (
            keep_looks and name in (b"eXIf", b"iCCP") and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:], "big")
        ):
            yield chunk
        start = end


def _jpeg_parts(data: bytes, keep_looks: bool) -> Iterator[bytes]:
    start = 2
    yield data[:start]
    while start + 4 <= len(data) and data[start] == 0xFF and data[start + 1] != _JPEG_SCAN:
        marker = data[start + 1]
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4], "big")
        looks = keep_looks and data.startswith((b"Exif\0", b"ICC_PROFILE\0"), start + 4)
        # Adobe's segment says how the channels are coded.
        if not 0xE0 <= marker <= 0xEF or looks or (marker == _JPEG_ADOBE and end - start >= 16):
            yield data[start:end]
        start = end
    yield data[start:]
