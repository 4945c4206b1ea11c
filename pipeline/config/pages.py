"""What `input.pages` says."""

import re
from dataclasses import dataclass

from pipeline.errors import ConfigError

_RANGE = re.compile(r"([1-9]\d{0,8})(-([1-9]\d{0,8})?)?", re.ASCII)
_LAST = 10**9


@dataclass(frozen=True)
class Pages:
    each: bool  # whether every page is a row
    ranges: tuple[range, ...]

    @classmethod
    def parse(cls, text: str) -> "Pages":
        plain = re.sub(r"\s*([-\u2013])\s*", "-", text.strip().lower())
        words = plain.replace(",", " ").split()
        each = words[:1] == ["each"]
        words = ["1-"] if words in (["each"], ["all"]) else words[each:]
        found = [_RANGE.fullmatch(word) for word in words]
        ranges = [range(int(one[1]), int(one[3] or (_LAST if one[2] else one[1])) + 1) for one in found if one]
        if not words or len(ranges) < len(words) or not all(ranges):
            raise ConfigError(
                f"input.pages must be each, all, pages from 1 such as '1-3,7', or 'each 1-3,7', not {text[:60]!r}."
            )
        return cls(each, tuple(ranges))

    def among(self, count: int) -> list[int]:
        """The chosen pages of a document that has this many, rising."""
        return sorted({page for pages in self.ranges for page in range(pages.start, min(pages.stop, count + 1))})
