"""Which prefixes a set of prompts shares: a picture before its questions, a system prompt, few-shot examples."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix

from pipeline.media.frame_pairs import paired_infos
from pipeline.models.base import Family
from pipeline.planning.resolved import ResolvedJob
from pipeline.records import BLOCK_UNIT, PRIMED_UNIT, SLOT, MediaInfo, Request

# Computing a prefix apart takes a request, and each reuse a copy of its state. Below these it does not pay.
_LEAST_LENGTH, _LEAST_SAVED = 32, 128


@dataclass
class Sharing:
    lengths: list[tuple[int, ...]]  # for each request, of its shared prefixes, rising, with each SLOT as one token
    computed_tokens: int  # what is left to compute of all their prompts, with media laid out


def find_sharing(resolved: ResolvedJob, asked: Sequence[tuple[Request, Sequence[MediaInfo]]]) -> Sharing:
    """Each request comes with its media. Only prefixes that pay are reported."""
    spelling = _Spelling(resolved.family)
    spelled = [spelling.spell(resolved.tasks[request.task].adapter, request.tokens, media) for request, media in asked]
    calls_of = {name: task.engine_calls for name, task in resolved.tasks.items()}
    calls = [calls_of[request.task] for request, _ in asked]
    tokens = sum(count * request.prompt_tokens for count, (request, _) in zip(calls, asked, strict=True))
    sharing = Sharing([() for _ in asked], tokens)
    unit = PRIMED_UNIT if resolved.family.state_bytes else BLOCK_UNIT
    # Sorted, the prompts under one prefix lie together, and the first and last of them differ the earliest.
    groups = [(sorted(range(len(spelled)), key=spelled.__getitem__), 0)] if spelled else []
    while groups:
        group, cached = groups.pop()
        prefix = commonprefix([spelled[group[0]], spelled[group[-1]]])
        reusable = (spelling.length(prefix[1:]) - 1) // unit * unit
        saved = (sum(calls[member] for member in group) - 1) * (reusable - cached)
        if reusable - cached >= _LEAST_LENGTH and saved >= _LEAST_SAVED:
            cached = reusable
            sharing.computed_tokens -= saved
            for member in group:
                sharing.lengths[member] += (len(prefix) - 1,)
        branches = defaultdict(list)
        for member in group:
            if len(spelled[member]) > len(prefix):
                branches[spelled[member][len(prefix)]].append(member)
        groups += [(branch, cached) for branch in branches.values() if len(branch) > 1 or calls[branch[0]] > 1]
    return sharing


class _Spelling:
    """Writes a prompt as numbers: its adapter, then its tokens, with a negative number of its own for each media."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._numbers: dict[str | None, int] = {}
        self._media_tokens: dict[int, int] = {}

    def spell(self, adapter: str | None, tokens: Sequence[int], media: Sequence[MediaInfo]) -> list[int]:
        spelled, at = [self._number(adapter), *tokens], 0
        for info in paired_infos(self._family, media):
            at = spelled.index(SLOT, at)
            spelled[at] = number = self._number(info.key)
            if number not in self._media_tokens:
                self._media_tokens[number] = len(self._family.layout(info).token_ids)
        return spelled

    def length(self, spelled: Sequence[int]) -> int:
        return sum(self._media_tokens.get(number, 1) for number in spelled)

    def _number(self, name: str | None) -> int:
        return self._numbers.setdefault(name, SLOT - 1 - len(self._numbers))
