"""Globs and braces, in `input.uri` and `input.exclude`."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator

from pipeline.errors import ConfigError, require
from pipeline.io import storage
from pipeline.sources.base import parent

MOST_NAMES = 1_000_000
MOST_GLOBS = 50_000

_WILDCARD = re.compile(r"[*?\[]")


class Patterns:
    """Names and globs, of which a path may match any. `translate` turns a glob into a regular expression."""

    def __init__(self, patterns: Iterable[str], translate: Callable[[str], str], setting: str) -> None:
        self.texts: set[str] = set()
        globs: list[str] = []
        for pattern in patterns:
            self.texts.add(pattern)
            if _WILDCARD.search(pattern):
                globs.append(pattern)
                require(len(globs) <= MOST_GLOBS, f"The braces in {setting} make over {MOST_GLOBS:,} globs: use fewer.")
        try:
            # One expression for all of them would take gigabytes to compile.
            groups = (globs[at : at + 500] for at in range(0, len(globs), 500))
            self._globs = [re.compile("|".join(map(translate, group))) for group in groups]
        except (ValueError, re.error) as error:
            raise ConfigError(f"{setting} is not a valid pattern ({error}).") from None

    def matches(self, path: str) -> bool:
        return path in self.texts or any(glob.match(path) for glob in self._globs)

    def covers(self, path: str) -> bool:
        """Whether it matches the path or a folder above it."""
        return any(map(self.matches, lineage(path)))


def lineage(path: str) -> Iterator[str]:
    """`a`, `a/b` and `a/b/c` for the last of these."""
    return itertools.accumulate(path.split("/"), "{}/{}".format)


def expand_braces(pattern: str) -> Iterator[str]:
    """`{000..002}` and `{a,b}`, as a shell expands them."""
    if "{" not in pattern:
        yield pattern
        return
    import bracex

    try:
        yield from bracex.iexpand(re.sub(r"[\\$]", r"\\\g<0>", pattern), limit=MOST_NAMES, return_empty=True)
    except (bracex.ExpansionLimitException, RecursionError):
        shown = storage.redact(pattern)[:200]
        raise ConfigError(f"The braces in {shown} make over a million names, or nest too deeply.") from None


def is_glob(text: str, root: str) -> bool:
    return bool(_WILDCARD.search(text)) and not storage.is_web(root)


def split_pattern(uri: str) -> tuple[str, str]:
    """The folder before the first pattern, and the rest."""
    parts = uri.split("/")
    for at in range(1 if storage.is_local(uri) else 3, len(parts)):
        literal = storage.is_local(uri) and os.path.lexists("/".join(parts[: at + 1]))
        if not literal and (is_glob(parts[at], uri) or "{" in parts[at]):
            return "/".join(parts[:at]) or "/", "/".join(parts[at:])
    return parent(uri), ""
