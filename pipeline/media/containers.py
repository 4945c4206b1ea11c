"""The files that hold many pictures. They count as media only in a job that turns their kind on."""

import re
from collections.abc import Collection
from typing import NamedTuple

from pipeline.config.input import InputConfig
from pipeline.config.media import MediaConfig

DOCUMENT, VIDEO = "document", "video"
SETTINGS = {DOCUMENT: "input.pages", VIDEO: "media.video"}
Opened = Collection[str]  # the kinds that a job has turned on
# MP4 and QuickTime, and Matroska and WebM.
READABLE_VIDEO = (
    rb"\0...(ftyp(?!avi[fs]|he[iv][cxms]|m[is]f1|crx |M4[AB] )|moov|free|skip|wide\0)|....mdat|\x1a\x45\xdf\xa3"
)


class Format(NamedTuple):
    kind: str
    reader: str  # a Container, in the module of the same name in parts/
    suffixes: str
    signature: bytes


_FORMATS = (
    Format(DOCUMENT, "Tiff", "tif tiff", rb"II[*+]\0|MM\0[*+]"),
    Format(VIDEO, "Video", "mp4 m4v mov mkv webm", READABLE_VIDEO),
    Format(DOCUMENT, "Pdf", "pdf", rb"(?!\xff\xd8|\x89PNG|PK).{0,200}%PDF-\d"),
)
_BY_SUFFIX = {suffix: each for each in _FORMATS for suffix in each.suffixes.split()}
HEAD_BYTES = 256


def opened_by(config: InputConfig, media: MediaConfig) -> frozenset[str]:
    return frozenset(kind for kind, setting in ((DOCUMENT, config.pages), (VIDEO, media.video)) if setting)


def container_of_name(name: str, opened: Opened) -> Format | None:
    found = _BY_SUFFIX.get(name.rpartition(".")[2].lower())
    return found if found and found.kind in opened else None


def container_of_bytes(head: bytes, opened: Opened) -> Format | None:
    return next((each for each in _FORMATS if each.kind in opened and re.match(each.signature, head, re.DOTALL)), None)
