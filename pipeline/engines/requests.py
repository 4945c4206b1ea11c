"""What every engine does to a prompt on the way in and to an answer on the way out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.errors import RowError
from pipeline.records import SLOT, Completion

if TYPE_CHECKING:
    from collections.abc import Sequence

    import numpy as np
    import torch

    from pipeline.engines.base import EngineSpec
    from pipeline.models.base import Family
    from pipeline.records import MediaInput, Prompt, Sampling

_EMBEDDING_DTYPES = ("float32", "float16", "uint16")


@dataclass(frozen=True)
class Placed:
    """One embedding and its place in the prompt, from its first token to its last."""

    media: MediaInput
    offset: int
    is_embedded: tuple[bool, ...]  # False at the separators in between
    grid: tuple[int, ...]


@dataclass(frozen=True)
class Traced(Completion):
    """What a request that asks for log-probabilities returns."""

    prompt_ids: tuple[int, ...] = ()  # as the model read them
    cached_tokens: int = 0  # how many of them came from the prefix cache


def check_prompt(family: Family, spec: EngineSpec, prompt: Prompt) -> None:
    if (slots := prompt.token_ids.count(SLOT)) != len(prompt.media):
        raise RowError("bad_prompt", f"The prompt has places for {slots} media but holds {len(prompt.media)}.")
    if not prompt.token_ids:
        raise RowError("bad_prompt", "The prompt is empty.")
    check_tokens(family, [token for token in prompt.token_ids if token != SLOT])
    if prompt.adapter is not None and prompt.adapter not in spec.adapters:
        raise RowError("bad_prompt", f"This engine was not started with the adapter {prompt.adapter!r}.")
    if any(media.embedded != spec.embedded for media in prompt.media):
        wanted = "embeddings" if spec.embedded else "decoded media"
        raise RowError("bad_embedding", f"This engine takes {wanted} only.")


def check_tokens(family: Family, token_ids: Sequence[int]) -> None:
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < family.vocab_size:
        raise RowError("bad_prompt", f"A token lies outside the model's vocabulary of {family.vocab_size}.")


def lay_out(family: Family, spec: EngineSpec, prompt: Prompt) -> tuple[list[int], list[Placed]]:
    """Expand the SLOTs, and refuse here whatever would raise inside the model and take its batch along."""
    check_prompt(family, spec, prompt)
    token_ids, spans = family.expand(prompt.token_ids, [media.info for media in prompt.media])
    if len(token_ids) >= spec.context_length:
        raise RowError(
            "prompt_too_long",
            f"The prompt has {len(token_ids)} tokens, which leaves no room for an answer "
            f"in the context of {spec.context_length}.",
        )
    placed = []
    for media, (offset, layout) in zip(prompt.media, spans, strict=True):
        shape = (layout.rows, family.embedding_width)
        if media.data.shape != shape or media.data.dtype.name not in _EMBEDDING_DTYPES:
            raise RowError(
                "bad_embedding",
                f"The embedding is {media.data.dtype} {media.data.shape}, but must be floats {shape}.",
            )
        is_embedded = [token == layout.embed_token for token in layout.token_ids]
        first, end = is_embedded.index(True), len(is_embedded) - is_embedded[::-1].index(True)
        placed.append(Placed(media, offset + first, tuple(is_embedded[first:end]), layout.grid))
    return token_ids, placed


def as_tensor(data: np.ndarray, dtype: torch.dtype, device: torch.device | str = "cpu") -> torch.Tensor:
    """A copy of an embedding, which may lie read-only in Ray's store, in the engine's dtype."""
    import torch

    tensor = torch.from_numpy(data.copy(order="C"))
    if tensor.dtype == torch.uint16:
        tensor = tensor.view(torch.bfloat16)
    return tensor.to(device, dtype)


def cut_at_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((cut for stop in stops if (cut := text.find(stop)) >= 0), default=None)]


class CompletionBuilder:
    """Collects one request's tokens and decides where they end, so that all engines end alike."""

    def __init__(self, family: Family, sampling: Sampling) -> None:
        self._family = family
        self._sampling = sampling
        self._stop_tokens = {*family.stop_token_ids, sampling.stop_token}
        # A token holds a byte or more. The spare ones cover special tokens, which hold none.
        self._tail = 8 + max((len(stop.encode()) for stop in sampling.stop), default=0)
        self.logprobs: list[dict[int, float]] = []
        self.token_ids: list[int] = []
        self.stopped = False

    def add(self, token: int, logprobs: dict[int, float] | None = None) -> None:
        if self.stopped:
            return
        self.token_ids.append(token)
        if logprobs is not None:
            self.logprobs.append(logprobs)
        self.stopped = token in self._stop_tokens or self._wrote_stop_string()

    def _wrote_stop_string(self) -> bool:
        stops = self._sampling.stop
        # The tail is cheap to decode, but may start inside a character, so the whole text has the last word.
        return bool(stops) and all(
            any(stop in text for stop in stops)
            for text in map(self._family.decode, (self.token_ids[-self._tail :], self.token_ids))
        )

    def finish(self, prompt_ids: Sequence[int], cached_tokens: int = 0) -> Completion:
        text = self._family.decode([token for token in self.token_ids if token not in self._stop_tokens])
        kept = cut_at_stop(text, self._sampling.stop)
        reason = "stop" if self.stopped or kept != text else "length"
        fields = (kept.strip(), tuple(self.token_ids), reason, len(prompt_ids))
        if self._sampling.logprobs:
            return Traced(*fields, tuple(self.logprobs), tuple(prompt_ids), cached_tokens)
        return Completion(*fields, tuple(self.logprobs))
