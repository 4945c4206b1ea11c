"""Tell images and clips from other files, by name or by their first bytes."""

import re

from pipeline.records import MediaKind

_SUFFIXES: dict[MediaKind, str] = {
    "image": "jpg jpeg jpe jfif mpo png apng webp avif heic heif hif gif tif tiff bmp ppm pgm pbm jp2",
    "audio": "wav flac mp3 ogg oga opus aif aiff",
}
_KIND_OF_SUFFIX = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_IMAGE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0|P[1-6]\s+[\d#]"
    rb"|....ftyp(avi[fs]|he[iv][cxms]|m[is]f1)|\0\0\0\x0cjP  ",
    re.DOTALL,
)
_AUDIO = re.compile(
    rb"(RIFF|RIFX|RF64)....WAVE|fLaC|OggS|ID3[\2-\4]|FORM....AIF|\xff[\xe2\xe3\xf2-\xf5\xfa-\xfd]", re.DOTALL
)
# MP4 and QuickTime, Matroska and WebM, AVI, Flash, Windows Media, and MPEG's two streams.
_VIDEO = (
    rb"(?s)....(ftyp(?!avi[fs]|he[iv][cxms]|m[is]f1|crx )|moov|mdat|wide\0)|\x1a\x45\xdf\xa3|RIFF....AVI |FLV\x01"
    rb"|\x30\x26\xb2\x75|\0\0\x01[\xb3\xba]|G\x40.{186}G"
)
_OTHERS = (
    (rb"(?is).{0,200}<svg", "an SVG drawing"),
    (rb"(\xef\xbb\xbf)?\s*<", "a web page"),
    (rb"version https://git-lfs", "a Git LFS pointer"),
    (rb"(?s).{0,200}%PDF-", "a PDF"),
    (rb"(?s)....ftypM4[AB] ", "MP4 audio"),
    (_VIDEO, "a video"),
    (rb"[\t\n\r -~]+\Z", "text"),
)


def kind_of_name(name: str) -> MediaKind | None:
    return _KIND_OF_SUFFIX.get(name.rpartition(".")[2].lower())


def kind_of_bytes(data: bytes) -> MediaKind | None:
    return "image" if _IMAGE.match(data) else "audio" if _AUDIO.match(data) else None


def explain_unknown(data: bytes) -> str:
    """Why these bytes are not media."""
    for pattern, name in _OTHERS:
        if re.match(pattern, data[:256]):
            return f"it is {name}, not an image or clip in a supported format"
    return "it is not an image or clip in a supported format, or its header is damaged"
