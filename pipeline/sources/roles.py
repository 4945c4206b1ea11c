"""Which columns hold a row's media, prompt or conversation."""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.errors import RowError
from pipeline.media.sniff import kind_of_bytes, kind_of_name
from pipeline.sources import cells
from pipeline.sources.names import find_column, plain_name

# What the first rows show a column to hold, from the weakest sign to the strongest.
OTHER, URL, FILE, EMBEDDED = EVIDENCE = ("other", "url", "file", "embedded")

HEAD_ROWS = 32
MOST_HEAD_ROWS = 1000

_STEMS = {
    "image": ("image", "img", "picture", "photo", "jpg", "jpeg", "png", "webp"),
    "audio": ("audio", "wav", "flac", "mp3"),
}
_FORMS = ("", "bytes", "data", "base64", "b64", "path", "file", "filepath", "filename", "url", "uri", "link")
_GENERAL = ("filename", "filepath", "path", "file", "media", "url", "uri", "link", "src")
_CONVERSATIONS = ("messages", "conversations", "conversation", "body")
_PROMPTS = ("prompt", "question")

Group = tuple[str, ...]


@dataclass(frozen=True)
class Columns:
    # For each source of media, groups of columns by preference: a row uses the first group that it fills.
    choices: tuple[tuple[Group, ...], ...]
    texts: Group  # may hold a conversation or prompt, by preference

    @functools.cached_property
    def media(self) -> Group:
        return tuple(name for groups in self.choices for group in groups for name in group)

    def media_of(self, row: Mapping[str, Any]) -> list[str]:
        names: list[str] = []
        for groups in self.choices:
            filled = (group for group in groups if any(row[name] not in (None, "", []) for name in group))
            names += next(filled, ())
        return names


class Roles:
    def __init__(self, named: Group | None, evidence: Mapping[str, str]) -> None:
        self._named = named
        self._evidence = evidence
        self.among = functools.lru_cache(maxsize=256)(self._among)

    def _among(self, names: Group) -> Columns:
        texts = tuple(filter(None, (find_column(name, names) for name in (*_CONVERSATIONS, *_PROMPTS))))
        if self._named is not None:
            return Columns(((tuple(filter(None, (find_column(name, names) for name in self._named))),),), texts)
        return Columns(self._detect([name for name in names if name not in texts]), texts)

    def _detect(self, names: list[str]) -> tuple[tuple[Group, ...], ...]:
        seen = self._evidence
        named = {name: rank for name in names if (rank := media_rank(name))}
        choices = []
        for kind in _STEMS:
            likely = {name: rank for name, rank in named.items() if rank[0] == kind and seen.get(name) != OTHER}
            embedded = tuple(name for name in names if seen.get(name) == EMBEDDED and _kind(name) == kind)
            linked = _group({name: rank for name, rank in likely.items() if name not in embedded})
            if groups := (embedded, *linked) if embedded else linked:
                choices.append(groups)
        if choices:
            return tuple(choices)
        links = [name for name in names if seen.get(name) in (URL, FILE)]
        general = {name: _GENERAL.index(_singular(name)) for name in links if _singular(name) in _GENERAL}
        if general:
            return (_group(general),)
        if files := tuple(name for name in links if seen[name] == FILE):
            return ((files,),)
        # Better an error for each row than answers about no picture.
        return (_group(named),) if named else ()


def is_prompt(name: str) -> bool:
    return plain_name(name) in _PROMPTS


def is_familiar(name: str) -> bool:
    """Whether the text is a name that tables of pictures often give a column."""
    usual = (*_GENERAL, *_CONVERSATIONS, *_PROMPTS, "id", "caption", "text")
    if len(name) > 40 or "." in name:
        return False
    return media_rank(name) is not None or _singular(name) in usual or plain_name(name) in usual


def media_rank(name: str) -> tuple[str, int, int] | None:
    """For a name such as `image_2` or `photo_url`: its kind, then its place in the order of preference."""
    for kind, stems in _STEMS.items():
        for at, stem in enumerate(stems):
            if _singular(name).startswith(stem) and (form := _singular(name)[len(stem) :]) in _FORMS:
                return kind, at, _FORMS.index(form)
    return None


def gather_evidence(rows: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Looks at the first rows, and at more of them while none shows any media."""
    evidence: dict[str, str] = {}
    for count, row in enumerate(itertools.islice(rows, MOST_HEAD_ROWS), 1):
        for name in row:
            if sign := _sign(row, name):
                evidence[name] = max(sign, evidence.get(name, OTHER), key=EVIDENCE.index)
        settled = any(sign != OTHER or name in _CONVERSATIONS for name, sign in evidence.items())
        if settled and count >= HEAD_ROWS:
            break
    return evidence


def _sign(row: Mapping[str, Any], name: str) -> str | None:
    try:
        first = next(cells.references(row[name]), None)
    except RowError:
        return OTHER
    if first is None:
        return None
    if isinstance(first, bytes):
        return EMBEDDED if kind_of_bytes(first) and _beyond_chance(first, name) else OTHER
    if cells.is_inline(first):
        return EMBEDDED if cells.is_inline_media(first) or media_rank(name) else OTHER
    text = first.strip()
    if cells.is_url(text):
        return FILE if kind_of_name(text.partition("?")[0]) else URL
    is_path = media_rank(name) or _singular(name) in _GENERAL or " " not in text
    return FILE if is_path and "." in text and kind_of_name(text) else OTHER


def _beyond_chance(data: bytes, name: str) -> bool:
    """A bare MP3 frame starts with two bytes that hashes and vectors often start with too."""
    return data[0] != 0xFF or data[1] == 0xD8 or media_rank(name) is not None


def _kind(name: str) -> str:
    return rank[0] if (rank := media_rank(name)) else "image"


@functools.lru_cache(maxsize=4096)
def _singular(name: str) -> str:
    """`image_urls` and `image_2_url` are both `imageurl`."""
    return re.sub(r"(base64|b64|mp3|bytes)|\d+|s$", r"\1", plain_name(name).replace("images", "image"))


def _group(ranks: Mapping[str, Any]) -> tuple[Group, ...]:
    return tuple(tuple(name for name in ranks if ranks[name] == rank) for rank in sorted(set(ranks.values())))
