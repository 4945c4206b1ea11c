"""What a file's name says about whether it is input."""

import functools
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from pipeline.errors import RowError
from pipeline.io.text import printable
from pipeline.media.containers import SETTINGS, Opened, container_of_name
from pipeline.media.sniff import kind_of_name

# Thumbnails, recycle bins and snapshots of Synology, QNAP, NetApp, Windows, macOS and Linux.
_SYSTEM_NAMES = frozenset(
    {
        *("@eadir", "@tmp", "@sharebin", "#recycle", "#snapshot"),
        *("@__thumb", "@recycle", "@recently-snapshot", "@transcode", "~snapshot"),
        *("$recycle.bin", "recycler", "system volume information", "thumbs.db", "desktop.ini"),
        *("__macosx", "network trash folder", "lost+found"),
    }
)
_COMPRESSED = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd)$")
UNREAD_PICTURE = "a picture in a format that is not read"
_UNREAD = {
    "a video": "mp4 m4v mov avi mkv webm mpg mpeg wmv flv 3gp ogv m2ts",
    "a PDF": "pdf",
    "a DjVu document": "djvu",
    "a clip in a format that is not read": "m4a aac wma amr",
    UNREAD_PICTURE: "jxl svg dcm exr",
}
UNREAD_KINDS = {suffix: kind for kind, suffixes in _UNREAD.items() for suffix in suffixes.split()}


def suffix_of(name: str) -> str:
    return _COMPRESSED.sub("", name.lower()).rpartition("/")[2].partition(".")[2].rpartition(".")[2]


def is_clutter(path: str) -> bool:
    """Whether it is hidden, or lies where a system keeps its own copies of things."""
    folder, _, name = path.rpartition("/")
    return (name[:1] == "." and name != "..") or name.lower() in _SYSTEM_NAMES or _is_cluttered_folder(folder)


@functools.lru_cache(maxsize=256)
def _is_cluttered_folder(folder: str) -> bool:
    return any(map(is_clutter, folder.split("/"))) if folder else False


def is_visible(path: str, opened: Opened = ()) -> bool:
    """In a folder, `_` hides a name too. But cameras name photos `_DSC0001.jpg`, and partitions may start with it."""
    *folders, last = path.split("/")
    if is_clutter(path) or any(part[:1] == "_" and "=" not in part for part in folders):
        return False
    return last[:1] != "_" or "=" in last or last.lower().endswith((".txt", ".caption")) or is_media(last, opened)


def is_media(name: str, opened: Opened = ()) -> bool:
    return "." in name and bool(kind_of_name(name) or (opened and container_of_name(name, opened)))


def unread_media(name: str, opened: Opened = ()) -> RowError | None:
    """The error for a file that looks like media, but is of a kind that the job does not read."""
    kind = UNREAD_KINDS.get(posixpath.splitext(name)[1][1:].lower())
    if not kind or container_of_name(name, opened):
        return None
    return RowError("unsupported_media", f"{printable(name)} is {kind}, which is not supported{how_to_read(name)}")


def how_to_read(name: str) -> str:
    """The end of a message about a file whose kind a setting turns on."""
    format = container_of_name(name, SETTINGS)
    return f" unless {SETTINGS[format.kind]} is set" if format else ""


def composed(name: str) -> str:
    """macOS stores `é` as two characters, and most programs write it as one."""
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def count_suffixes(names: Iterable[str]) -> Counter[str]:
    """Files such as `._a.jpg` are not counted, since they only look like data."""
    names = (name for name in names if not posixpath.basename(name).startswith("."))
    return Counter(f".{printable(suffix)}" if (suffix := suffix_of(name)) else "" for name in names)
