"""Paths and URIs as text."""

import os
import re
from urllib.parse import unquote

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_ALIASES = {"s3a": "s3", "s3n": "s3"}
_USERINFO = re.compile(r"(?<=://)[^/\s@:\[]*:(?!\d+[/?])[^\s@]*@|(?:(?<=http://)|(?<=https://))[^/\s@]+@")
_QUERY = re.compile(r"\?[^\s'\"<>=?]+=[^\s'\"<>]*")


def scheme(uri: str) -> str:
    match = _SCHEME.match(uri)
    return _ALIASES.get(match[1].lower(), match[1].lower()) if match else "file"


def is_local(uri: str) -> bool:
    return scheme(uri) == "file"


def is_web(uri: str) -> bool:
    return scheme(uri) in ("http", "https")


def absolute(uri: str) -> str:
    if not is_local(uri):
        return f"{scheme(uri)}://{uri.partition('://')[2]}".rstrip("/")
    if _SCHEME.match(uri):
        uri = uri.partition("://")[2].removeprefix("localhost")
        uri = uri if os.path.lexists(uri) else unquote(uri)
    return os.path.abspath(os.path.expanduser(uri))


def join(uri: str, *parts: str) -> str:
    return "/".join([uri.rstrip("/"), *(part.strip("/") for part in parts)]) if parts else uri


def redact(text: str) -> str:
    """The text without the passwords and query strings of any URLs in it."""
    return _QUERY.sub("", _USERINFO.sub("", text))
