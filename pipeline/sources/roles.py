"""Which columns hold a row's media, prompt or conversation."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.config.names import column_of, find_column, plain_name, read_field, walk_fields
from pipeline.errors import RowError
from pipeline.media.containers import DOCUMENT, VIDEO, Opened, container_of_bytes, container_of_name
from pipeline.media.sniff import kind_of_bytes, kind_of_name
from pipeline.sources import cells
from pipeline.sources.filenames import UNREAD_KINDS, UNREAD_PICTURE

# What the first rows show a column to hold, from the weakest sign to the strongest.
EVIDENCE = ("other", "unsupported", "url", "file", "embedded", "request")
OTHER, UNSUPPORTED, URL, FILE, EMBEDDED, REQUEST = EVIDENCE

HEAD_ROWS = 32
MOST_HEAD_ROWS = 1000
# How far past the first rows to look for new columns, and for the first cell of a column that has been empty.
_NEW_BYTES, _EMPTY_BYTES = 256 << 10, 64 << 20

_STEMS = {
    "image": ("image", "img", "picture", "photo", "jpg", "jpeg", "png", "webp"),
    "audio": ("audio", "wav", "flac", "mp3"),
}
_FORMS = ("", "bytes", "data", "base64", "b64", "path", "file", "filepath", "filename", "url", "uri", "link")
_GENERAL = ("filename", "filepath", "path", "file", "media", "url", "uri", "link", "src")
KIND_CALLED: dict[str | None, str] = {"a video": VIDEO, "a PDF": DOCUMENT}
_CONVERSATIONS = ("messages", "conversations", "conversation", "body")
_REQUESTS = ("params", "request", "model_input", "contents")  # common words, so they count only by what they hold
_PROMPTS = ("prompt", "question")
_CONTEXT = ("system", "history", "response")

Group = tuple[str, ...]


@dataclass(frozen=True)
class Columns:
    # For each source of media, groups of fields by preference: a row uses the first group that it fills.
    choices: tuple[tuple[Group, ...], ...]
    asks: Group  # may hold a conversation or prompt, by preference
    media: Group  # the columns that hold nothing but media
    texts: Group  # every other column that a request is read from

    def media_of(self, row: Mapping[str, Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for groups in self.choices:
            for group in groups:
                held = {name: row[name] if name in row else read_field(row, name) for name in group}
                if any(isinstance(cell, bytes | dict) or not cells.is_empty(cell) for cell in held.values()):
                    found |= held
                    break
        return found


class Roles:
    def __init__(self, named: Group | None, evidence: Mapping[str, str]) -> None:
        self._named = named
        self.evidence = evidence
        self.among = functools.lru_cache(maxsize=256)(self._among)

    def _among(self, names: Group) -> Columns:
        def present(*wanted: str) -> Group:
            return tuple(filter(None, (find_column(name, names) for name in wanted)))

        seen = self.evidence
        requests = (name for name in present(*_REQUESTS) if seen.get(name) == REQUEST or self._named is not None)
        asks = (*present(*_CONVERSATIONS), *requests, *present(*_PROMPTS))
        if self._named is not None:
            fields = tuple(find_column(name, names) or name for name in self._named if column_of(name, names))
            choices: tuple[tuple[Group, ...], ...] = ((fields,),)
        else:
            choices = self._detect([name for name in names if name not in asks], names)
        fields = tuple(name for groups in choices for group in groups for name in group)
        if fields or present("history", "response"):  # on its own, a query is a search term
            asks += tuple(name for name in present("query") if name not in fields)
        holders = (column_of(name, names) for name in fields if name not in names)
        texts = dict.fromkeys((*asks, *(present(*_CONTEXT) if asks else ()), *filter(None, holders)))
        return Columns(choices, asks, tuple(name for name in fields if name in names), tuple(texts))

    def _detect(self, names: list[str], every: Group) -> tuple[tuple[Group, ...], ...]:
        seen = self.evidence
        if choices := self._by_name_or_bytes(names):
            return choices
        links = [name for name in names if seen.get(name) in (URL, FILE)]
        general = {name: _GENERAL.index(_singular(name)) for name in links if _singular(name) in _GENERAL}
        if general:
            return (_group(general),)
        if files := tuple(name for name in links if seen[name] == FILE):
            return ((files,),)
        inner = [name for name in seen if name not in every and name.partition(".")[0] in names]
        if choices := self._by_name_or_bytes(inner, nested=True):
            return choices
        # Better an error for each row than answers about no picture.
        named = {name: rank for name in names if (rank := media_rank(name))}
        return (_group(named),) if named else ()

    def _by_name_or_bytes(self, names: list[str], nested: bool = False) -> tuple[tuple[Group, ...], ...]:
        seen = self.evidence
        ranks = {name: rank for name in names if (rank := media_rank(name.rpartition(".")[2] if nested else name))}
        choices = []
        for kind in _STEMS:
            embedded = tuple(
                name for name in names if seen.get(name) == EMBEDDED and ranks.get(name, ("image",))[0] == kind
            )
            likely = {name: rank for name, rank in ranks.items() if rank[0] == kind and seen.get(name) != OTHER}
            linked = _group({name: rank for name, rank in likely.items() if name not in embedded})
            # A path is where embedded bytes came from, unless it is `image` and they are, say, `mask`.
            same = any(name in ranks or _singular(name) in (*_FORMS, "content") for name in embedded)
            if embedded and linked and not same and ranks[linked[0][0]][2] == 0:
                choices += [linked, (embedded,)]
            elif groups := (embedded, *linked) if embedded else linked:
                choices.append(groups)
        return tuple(choices)


def is_prompt(name: str) -> bool:
    return plain_name(name) in (*_PROMPTS, "query")


@functools.lru_cache(maxsize=4096)
def may_be_request(name: str) -> bool:
    return plain_name(name) in map(plain_name, _REQUESTS)


def is_stem(name: str) -> bool:
    """Whether a column is named like `image_id`."""
    start = re.sub(r"(id|name)$", "", plain_name(name))
    return start != plain_name(name) and (start == "file" or media_rank(start) is not None)


def is_general(name: str) -> bool:
    return _singular(name) in _GENERAL


@functools.lru_cache(maxsize=4096)
def unsupported_column(name: str) -> str | None:
    """What a column named like `video_url` holds."""
    for stem, what in (("video", "a video"), ("clip", "a video"), ("movie", "a video"), ("pdf", "a PDF")):
        if _singular(name).startswith(stem) and _singular(name)[len(stem) :] in _FORMS:
            return what
    return None


def unsupported_file(text: str) -> str | None:
    """What a path or URL points at, if that is media of a kind that is not supported."""
    _, dot, suffix = text.strip().partition("?")[0].rpartition(".")
    kind = UNREAD_KINDS.get(suffix.lower()) if dot else None
    return None if kind == UNREAD_PICTURE else kind  # a logo or a drawing is seldom what a row asks about


def is_familiar(name: str) -> bool:
    """Whether the text is a name that tables of pictures often give a column."""
    usual = (*_GENERAL, *_CONVERSATIONS, *_PROMPTS, "id", "caption", "text")
    if len(name) > 40 or "." in name:
        return False
    return media_rank(name) is not None or _singular(name) in usual or plain_name(name) in usual


@functools.lru_cache(maxsize=4096)
def media_rank(name: str) -> tuple[str, int, int] | None:
    """For a name such as `image_2` or `photo_url`: its kind, then its place in the order of preference."""
    for kind, stems in _STEMS.items():
        for at, stem in enumerate(stems):
            if _singular(name).startswith(stem) and (form := _singular(name)[len(stem) :]) in _FORMS:
                return kind, at, _FORMS.index(form)
    return None


def gather_evidence(rows: Iterable[Mapping[str, Any]], opened: Opened = ()) -> dict[str, str]:
    """Looks at the first rows, and at more of them while none shows any media. Keys are dotted names."""
    evidence: dict[str, str] = {}
    names: set[str] = set()
    head = itertools.islice(rows, MOST_HEAD_ROWS)
    for count, row in enumerate(head, 1):
        names.update(row)
        for name, sign in _signs(row, row, opened):
            evidence[name] = max(sign, evidence.get(name, OTHER), key=EVIDENCE.index)
        settled = any(sign not in (OTHER, UNSUPPORTED) or name in _CONVERSATIONS for name, sign in evidence.items())
        if settled and count >= HEAD_ROWS:
            break
    # A column that starts later may join the others that are like it, but may not take their place.
    usual, size = set(evidence.values()), 0
    for row in head:
        names.update(row)
        for name, sign in list(_signs(row, [name for name in row if name not in evidence], opened)):
            if sign == OTHER or media_rank(name) or (sign in usual and not is_general(name)):
                evidence[name] = sign
        with contextlib.suppress(RowError):
            size += sum(
                len(cell) for name in row for _, cell in walk_fields(name, row[name]) if type(cell) in (str, bytes)
            )
        if size > (_NEW_BYTES if names <= evidence.keys() else _EMPTY_BYTES):
            break
    return evidence


def _signs(row: Mapping[str, Any], names: Iterable[str], opened: Opened, inside: str = "") -> Iterator[tuple[str, str]]:
    for name in names:
        try:
            cell = row[name]
        except RowError:
            yield name, OTHER
            continue
        sign = REQUEST if may_be_request(name) and holds_turns(cell) else sign_of(cell, name, opened)
        if sign and (not inside or sign == EMBEDDED or (sign in (URL, FILE) and media_rank(name))):
            yield inside + name, sign
        if isinstance(cell, dict) and sign in (OTHER, URL) and plain_name(name) not in _CONVERSATIONS:
            yield from _signs(cell, cell, opened, f"{inside}{name}.")


def holds_turns(cell: Any) -> bool:
    """Whether a cell is a request's body, or a list of Gemini's turns."""
    if isinstance(cell, dict):
        return isinstance(cell.get("messages", cell.get("contents")), list)
    return isinstance(cell, list) and any(isinstance(turn, dict) and "parts" in turn for turn in cell)


def sign_of(cell: Any, name: str, opened: Opened = ()) -> str | None:
    """What one cell shows its column to hold, or None if it is empty."""
    try:
        first = next(cells.references(cell), None)
    except RowError:
        return OTHER
    if first is None:
        return None
    if opened and (sign := _sign_of_container(first, name, opened)):
        return sign
    if isinstance(first, bytes):
        return EMBEDDED if kind_of_bytes(first) and _beyond_chance(first, name) else OTHER
    if cells.is_inline(first):
        return EMBEDDED if cells.is_inline_media(first) or media_rank(name) else OTHER
    text = first.strip()
    if cells.is_url(text):
        return FILE if kind_of_name(text.partition("?")[0]) else URL
    if "." not in text or not (" " not in text or media_rank(name) or is_general(name) or unsupported_column(name)):
        return OTHER
    return FILE if kind_of_name(text) else UNSUPPORTED if unsupported_file(text) else OTHER


def _sign_of_container(reference: bytes | str, name: str, opened: Opened) -> str | None:
    if isinstance(reference, bytes) or cells.is_inline(reference):
        return EMBEDDED if container_of_bytes(cells.head_of(reference), opened) else None
    text = reference.strip()
    is_named = KIND_CALLED.get(unsupported_column(name)) in opened
    if cells.is_url(text):
        return FILE if is_named or container_of_name(text.partition("?")[0], opened) else None
    is_path = "." in text and (" " not in text or is_named or is_general(name) or _singular(name).startswith("doc"))
    return FILE if is_path and container_of_name(text, opened) else None


def _beyond_chance(data: bytes, name: str) -> bool:
    """A bare MP3 frame starts with two bytes that hashes and vectors often start with too."""
    return data[0] != 0xFF or data[1] == 0xD8 or media_rank(name) is not None


@functools.lru_cache(maxsize=4096)
def _singular(name: str) -> str:
    """`image_urls` and `image_2_url` are both `imageurl`."""
    return re.sub(r"(base64|b64|mp3|bytes)|\d+|s$", r"\1", plain_name(name).replace("images", "image"))


def _group(ranks: Mapping[str, Any]) -> tuple[Group, ...]:
    return tuple(tuple(name for name in ranks if ranks[name] == rank) for rank in sorted(set(ranks.values())))
