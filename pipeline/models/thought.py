"""How a model sets its reasoning apart from its answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

_NEAR = 3  # tokens: white space may stand beside the opening


@dataclass(frozen=True)
class Thought:
    markers: tuple[int, int] | None = None  # the opening and closing tokens
    tags: tuple[str, str] | None = None  # for a model that spells them in ordinary tokens
    bridge: tuple[int, ...] = ()  # what follows the closing token

    def is_open(self, prompt: Sequence[int]) -> bool:
        """Whether the chat template has begun a thought for the model to go on with."""
        return bool(self.markers and self.markers[0] in prompt[-_NEAR:] and self.markers[1] not in prompt[-_NEAR:])

    def split(
        self, ids: Sequence[int], opened: bool, decode: Callable[[Sequence[int]], str]
    ) -> tuple[str, str | None] | None:
        """The reasoning and the answer, which is None if the thought never ended. None if there was no thought."""
        if self.markers:
            opening, closing = self.markers
            if not opened and opening not in ids[:_NEAR]:
                return None
            end = ids.index(closing) if closing in ids else len(ids)
            reasoning = decode([token for token in ids[:end] if token != opening])
            return reasoning.strip(), decode(ids[end + 1 :]) if end < len(ids) else None
        text = decode(ids).lstrip()
        if not (self.tags and text.startswith(self.tags[0])):
            return None
        reasoning, closed, answer = text.removeprefix(self.tags[0]).partition(self.tags[1])
        return reasoning.strip(), answer if closed else None
