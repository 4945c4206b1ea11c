"""Some of a safetensors file's tensors as a file of their own, made from byte ranges of the original."""

import json
from collections.abc import Callable, Iterator
from operator import index

RANGE_BYTES = 32 << 20
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def excerpt(read: Callable[[int, int], bytes], prefixes: tuple[str, ...]) -> Iterator[bytes]:
    """The new file's bytes. `read(start, end)` gives the original's, and damage raises ValueError."""

    def whole(start: int, end: int) -> bytes:
        if len(data := read(start, end)) != end - start:
            raise ValueError("it is not a whole safetensors file")
        return data

    body = _LENGTH_BYTES + int.from_bytes(whole(0, _LENGTH_BYTES), "little")
    if not _LENGTH_BYTES < body <= _MAX_HEADER_BYTES:
        raise ValueError("it is not a safetensors file")
    text = whole(_LENGTH_BYTES, body)
    try:
        header = {name: entry for name, entry in json.loads(text).items() if name.startswith(prefixes)}
        header.pop("__metadata__", None)
        offsets = {name: entry["data_offsets"] for name, entry in header.items()}
        places = sorted((index(start), index(end), name) for name, (start, end) in offsets.items())
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError("its safetensors header is damaged") from None

    kept, size = {}, 0
    spans: list[list[int]] = []  # neighbours are read together
    for start, end, name in places:
        kept[name] = header[name] | {"data_offsets": [size, size := size + end - start]}
        if spans and spans[-1][1] == body + start:
            spans[-1][1] = body + end
        else:
            spans.append([body + start, body + end])
    text = json.dumps(kept).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)  # keeps the tensors aligned
    yield len(text).to_bytes(_LENGTH_BYTES, "little") + text
    for start, end in spans:
        for at in range(start, end, RANGE_BYTES):
            yield whole(at, min(at + RANGE_BYTES, end))
