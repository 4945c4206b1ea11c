"""Which prefixes a set of prompts shares: a picture before its questions, a system prompt, few-shot examples."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from os.path import commonprefix

from pipeline.models.base import Family
from pipeline.records import MATCH_UNIT, SLOT, MediaInfo

# Computing a prefix apart takes a request, and each reuse a copy of its state. Below these it does not pay.
_LEAST_LENGTH, _LEAST_SAVED = 32, 128


@dataclass
class Sharing:
    # For each prompt, the lengths of its shared prefixes, rising, with each SLOT as one token.
    lengths: list[tuple[int, ...]] = field(default_factory=list)
    saved_tokens: int = 0  # with media laid out


def find_sharing(family: Family, prompts: Iterable[tuple[str | None, Sequence[int], Sequence[MediaInfo]]]) -> Sharing:
    """Each prompt is its adapter, token ids and media. Only prefixes that pay are reported."""
    spelling = _Spelling(family)
    spelled = [spelling.spell(*prompt) for prompt in prompts]
    sharing = Sharing([() for _ in spelled])
    # Sorted, the prompts under one prefix lie together, and the first and last of them differ the earliest.
    groups = [(sorted(range(len(spelled)), key=spelled.__getitem__), 0)] if len(spelled) > 1 else []
    while groups:
        group, cached = groups.pop()
        prefix = commonprefix([spelled[group[0]], spelled[group[-1]]])
        reusable = (spelling.length(prefix[1:]) - 1) // MATCH_UNIT * MATCH_UNIT
        saved = (len(group) - 1) * (reusable - cached)
        if reusable - cached >= _LEAST_LENGTH and saved >= _LEAST_SAVED:
            cached = reusable
            sharing.saved_tokens += saved
            for member in group:
                sharing.lengths[member] += (len(prefix) - 1,)
        groups += [(branch, cached) for branch in _branches(group, spelled, len(prefix))]
    return sharing


def _branches(group: list[int], spelled: list[list[int]], depth: int) -> Iterator[list[int]]:
    for following, members in groupby(group, lambda member: spelled[member][depth : depth + 1]):
        if following and len(branch := list(members)) > 1:
            yield branch


class _Spelling:
    """Writes a prompt as numbers: its adapter, then its tokens, with a negative number of its own for each media."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._numbers: dict[str | None, int] = {}
        self._media_tokens: dict[int, int] = {}

    def spell(self, adapter: str | None, tokens: Sequence[int], media: Sequence[MediaInfo]) -> list[int]:
        spelled, at = [self._number(adapter), *tokens], 0
        for info in media:
            at = spelled.index(SLOT, at)
            spelled[at] = number = self._number(info.key)
            if number not in self._media_tokens:
                self._media_tokens[number] = len(self._family.layout(info).token_ids)
        return spelled

    def length(self, spelled: Sequence[int]) -> int:
        return sum(self._media_tokens.get(number, 1) for number in spelled)

    def _number(self, name: str | None) -> int:
        return self._numbers.setdefault(name, SLOT - 1 - len(self._numbers))
