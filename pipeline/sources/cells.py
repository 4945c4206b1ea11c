"""The ways that a cell holds media: bytes, {bytes, path}, base64, data URIs, paths, URLs, and lists of them."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote_to_bytes

from pybase64 import b64decode

from pipeline.errors import RowError
from pipeline.io import storage
from pipeline.media.containers import HEAD_BYTES
from pipeline.media.sniff import kind_of_bytes

KEYS = (
    "bytes",
    "data",
    "base64",
    "url",
    "image_url",
    "path",
    "src",
    "image",
    "audio",
    "file_uri",
    "fileUri",
    "file_data",
)
LONGEST_PATH = 4096
_DATA_URI = re.compile(r"\s*data:([^,]{0,200}),", re.IGNORECASE)
_BASE64_HEAD = re.compile(r" ?([A-Za-z0-9+/_-]{24})")
_BASE64_CONTAINER = re.compile(r"JVBERi0|AAAA.GZ0eX|GkXfo")  # PDF, MP4 and Matroska
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")
_URL = re.compile(r"\s*[a-z][a-z0-9]+://\S*\s*\Z", re.IGNORECASE)
_QUOTED = r"""b?'(?:[^'\\]++|\\.)*+'|b?"(?:[^"\\]++|\\.)*+\""""
_PRINTED = re.compile(rf"(?=[\[{{b])(?:[\[\]{{}}:,\s]{{0,8}}+(?:{_QUOTED}|None|null)){{1,4096}}+[\]}}\s]{{0,8}}")
_SIGNED = re.compile(
    r"[?&][\w.-]*(sig|signature|token|credential|secret|password|key|keyid|auth|hmac|jwt)=", re.IGNORECASE
)


def references(cell: Any) -> Iterator[bytes | str]:
    """Each image or clip in the cell, still encoded as it was found."""
    if isinstance(cell, list):
        for item in cell:
            yield from references(item)
    elif isinstance(cell, dict):
        found = next((cell[key] for key in KEYS if not is_empty(cell.get(key))), None)
        if found is None and not cell.keys() & set(KEYS):
            raise RowError("bad_row", f"a media cell needs bytes, path or url, not {', '.join(cell)[:80]}")
        yield from references(b"" if found is None else found)
    elif isinstance(cell, bytes):
        # Some writers store text in binary columns.
        is_text = cell.startswith((b"http://", b"https://", b"data:")) or _is_base64(cell[:24].decode("latin-1"))
        yield cell.decode("latin-1") if is_text else cell
    elif isinstance(cell, str):
        if (printed := read_printed(cell)) is not None:
            yield from references(printed)
        elif cell.strip() not in ("", "[]"):
            yield cell
    elif hasattr(cell, "shape") or (cell is not None and cell == cell):  # pandas writes a missing value as NaN
        raise RowError("bad_row", f"a media cell holds {str(cell)[:40]}, which is not bytes, a path or a URL")


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str | bytes | list | dict) and not cell)


def read_printed(text: str) -> Any:
    """Bytes, a list or a dict as Python or JSON prints it, which is how pandas saves one into a CSV."""
    if _PRINTED.fullmatch(text):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(text)
    return None


def is_inline(text: str) -> bool:
    if _DATA_URI.match(text) or _is_base64(text) or is_inline_container(text):
        return True
    return len(text) > LONGEST_PATH and "://" not in text[:16]


def is_inline_media(text: str) -> bool:
    """Whether the text plainly is an image or clip, whatever column it lies in."""
    if header := _DATA_URI.match(text):
        return header[1].lower().startswith(("image/", "audio/")) or _is_base64(text[header.end() :])
    return _is_base64(text) and not text.startswith("//")  # see roles._beyond_chance


def is_inline_container(text: str) -> bool:
    start = header.end() if (header := _DATA_URI.match(text)) else 0
    return bool(_BASE64_CONTAINER.match(text, start)) and "." not in text[-6:]


def decode_inline(text: str) -> bytes:
    if header := _DATA_URI.match(text):
        text = text[header.end() :]
        if not header[1].lower().endswith("base64"):
            return unquote_to_bytes(text)
    with contextlib.suppress(ValueError):
        return b64decode(text, validate=True)
    try:
        if "%" in text:
            text = unquote_to_bytes(text).decode("ascii")
        text = text.translate(_URL_SAFE)
        return b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise RowError("undecodable", "it is not valid base64") from None


def head_of(reference: bytes | str) -> bytes:
    """The first bytes of what a cell holds itself, or none if they cannot be decoded."""
    if isinstance(reference, bytes):
        return reference[:HEAD_BYTES]
    start = header.end() if (header := _DATA_URI.match(reference)) else 0
    try:
        return decode_inline(reference[: start + 32])
    except RowError:
        return b""


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def without_secrets(text: str) -> str:
    """A URL keeps its query string unless that is signed."""
    if "://" not in text[:16]:
        return text
    address, mark, query = text.partition("?")
    return storage.redact(address) + ("" if _SIGNED.search(mark + query) else mark + query)


def strip(cell: Any, keep_media: bool) -> Any:
    """A media cell as it passes through to the output."""
    if isinstance(cell, list):
        items = [strip(item, keep_media) for item in cell]
        return None if items and all(item is None for item in items) else items
    if isinstance(cell, dict):
        return {key: strip(item, keep_media) for key, item in cell.items()}
    if isinstance(cell, str) and (printed := read_printed(cell)) is not None:
        stripped = strip(printed, keep_media)
        return cell if stripped == printed else stripped and json.dumps(stripped, ensure_ascii=False)
    if isinstance(cell, bytes) or (isinstance(cell, str) and is_inline(cell)):
        return cell if keep_media else None
    return without_secrets(cell) if isinstance(cell, str) else cell


def _is_base64(text: str) -> bool:
    head = _BASE64_HEAD.match(text)
    if head is None or "." in text[-6:]:
        return False
    return kind_of_bytes(b64decode(head[1].translate(_URL_SAFE))) is not None
