"""Names what a file is, when it is no kind of media that can be read."""

import re

from pipeline.media.containers import READABLE_VIDEO, SETTINGS, container_of_bytes

# AVI, Flash, Windows Media, and MPEG's two streams.
_OTHER_VIDEO = rb"RIFF....AVI |FLV\x01|\x30\x26\xb2\x75|\0\0\x01[\xb3\xba]|G\x40.{186}G"
_OTHERS = (
    (rb"(?is).{0,200}<svg", "an SVG drawing"),
    (rb"(\xef\xbb\xbf)?\s*<", "a web page"),
    (rb"version https://git-lfs", "a Git LFS pointer"),
    (rb"(?s).{0,200}%PDF-", "a PDF"),
    (rb"(?s)....ftypM4[AB] ", "MP4 audio"),
    (rb"(?s)%b|%b" % (READABLE_VIDEO, _OTHER_VIDEO), "a video"),
    (rb"[\t\n\r -~]+\Z", "text"),
)


def explain_unknown(data: bytes) -> str:
    """Why these bytes are not media."""
    for pattern, name in _OTHERS:
        if re.match(pattern, data[:256]):
            format = container_of_bytes(data[:256], SETTINGS)
            advice = f": set {SETTINGS[format.kind]} to read it" if format else ""
            return f"it is {name}, not an image or clip in a supported format{advice}"
    return "it is not an image or clip in a supported format, or its header is damaged"
